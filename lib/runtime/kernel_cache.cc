#include "runtime/kernel_cache.h"

#include <pthread.h>

#include <array>
#include <future>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <tuple>

#include "runtime/nvrtc.h"
#include "runtime/pool.h"

namespace jaxops {
namespace {

// A source's digest, the assertions that follow it, and a compute capability or a device.
using Key = std::tuple<std::string, std::string, int>;

// Indexed by whether the buffers are aligned.
template <class T>
using Forms = std::array<T, 2>;

// Compiled by the first thread that waits for it: the pool's, or one that needs it sooner.
using Cubin = std::shared_future<std::string>;
using EntryPoints = std::vector<Driver::Function>;

struct Cache {
  std::mutex mutex;
  std::map<Key, Forms<Cubin>, std::less<>> compiled;
  std::map<Key, Forms<EntryPoints>, std::less<>> loaded;
  std::mutex loading;  // Held across a load, which leaves `mutex` free for launches meanwhile.
  std::shared_mutex compiling;  // Shared by the threads that are in NVRTC.
  Pool pool;
};

// Never destroyed: XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

// A forked child has none of the threads that hold the locks or owe the results, so it starts anew.
[[maybe_unused]] const int on_fork = pthread_atfork(nullptr, nullptr, [] { new (&cache) Cache; });

Cubin Enqueue(std::string source, int capability, bool aligned) {
  const Cubin cubin = std::async(std::launch::deferred, [=, source = std::move(source)] {
    const std::shared_lock lock(cache.compiling);
    return nvrtc::Compile(source, capability, aligned);
  });
  cache.pool.Submit([cubin] { cubin.wait(); });
  return cubin;
}

Forms<Cubin> Compiled(std::string_view digest, std::string_view source,
                      const std::string& assertions, int capability, bool any_alignment) {
  const std::scoped_lock lock(cache.mutex);
  const auto found = cache.compiled.find(std::tie(digest, assertions, capability));
  if (found != cache.compiled.end()) return found->second;
  const std::string text = std::string(source) + assertions;
  const Cubin first = Enqueue(text, capability, !any_alignment);
  const Cubin aligned = any_alignment ? Enqueue(text, capability, true) : first;
  return cache.compiled[Key(digest, assertions, capability)] = {first, aligned};
}

Forms<Cubin> Compiled(const Record& record, int capability) {
  return Compiled(record.digest, record.source, record.assertions, capability,
                  record.takes_any_alignment());
}

const Forms<EntryPoints>* Loaded(const Record& record, int device) {
  const std::scoped_lock lock(cache.mutex);
  const auto found = cache.loaded.find(std::tie(record.digest, record.assertions, device));
  return found == cache.loaded.end() ? nullptr : &found->second;
}

}  // namespace

void Prefetch(std::string_view digest, std::string_view source, int capability,
              bool any_alignment) {
  const Driver& driver = Driver::Get();
  for (int device = 0, count = driver.DeviceCount(); device < count; ++device) {
    if (driver.Capability(device) == capability)
      Compiled(digest, source, "", capability, any_alignment);
  }
}

void Prefetch(const Record& record, int device) {
  if (Loaded(record, device)) return;
  Compiled(record, Driver::Get().Capability(device));
}

void Settle() {
  cache.pool.Cancel();
  const std::scoped_lock lock(cache.compiling);
}

void Load(const Record& record, int device, Driver::Stream stream) {
  if (Loaded(record, device)) return;

  const Driver& driver = Driver::Get();
  const int capability = driver.Capability(device);
  const Forms<Cubin> cubins = Compiled(record, capability);
  try {
    for (const Cubin& cubin : cubins) cubin.get();
  } catch (const std::exception& failure) {
    // Forget a failure, so that the next call can succeed once its cause is mended.
    const std::scoped_lock lock(cache.mutex);
    cache.compiled.erase(Key(record.digest, record.assertions, capability));
    Record::RefuseIfAnAssertionFailed(failure.what());
    throw;
  }

  const std::scoped_lock loading(cache.loading);
  if (Loaded(record, device)) return;
  std::vector<std::string> names;
  for (size_t i = 0; i < record.grid_count(); ++i) names.push_back(record.entry_point(i));
  Forms<EntryPoints> forms;
  for (int aligned = !record.takes_any_alignment(); aligned < 2; ++aligned) {
    forms[aligned] = driver.Load(stream, cubins[aligned].get(), names, record.shared_bytes);
  }
  const std::scoped_lock lock(cache.mutex);
  cache.loaded.emplace(Key(record.digest, record.assertions, device), forms);
}

const EntryPoints& Functions(const Record& record, int device, bool aligned) {
  if (const auto* forms = Loaded(record, device)) return (*forms)[aligned];
  throw Fault("XLA ran a call that it had not initialized. Report this, with JAX's version.");
}

}  // namespace jaxops
