#include "runtime/kernel_cache.h"

#include <algorithm>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <semaphore>
#include <set>
#include <thread>
#include <tuple>

#include "runtime/nvrtc.h"

namespace jaxops {
namespace {

// A source's digest, a compute capability or a device, and whether the buffers are aligned.
using Key = std::tuple<std::string, int, bool>;
using Cubin = std::shared_future<std::string>;

struct Cache {
  std::mutex mutex;
  std::map<Key, Cubin, std::less<>> compiled;
  std::map<Key, std::vector<Driver::Function>, std::less<>> loaded;
  std::mutex loading;  // Held across a load, which leaves `mutex` free for launches meanwhile.
  std::counting_semaphore<> compilers{std::max(1u, std::thread::hardware_concurrency())};
};

// Never destroyed: XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

std::string CompileInTurn(const std::string& source, int capability, bool aligned) {
  struct Turn {
    Turn() { cache.compilers.acquire(); }
    ~Turn() { cache.compilers.release(); }
  } turn;
  return nvrtc::Compile(source, capability, aligned);
}

Cubin Compiled(std::string_view digest, std::string_view source, int capability, bool aligned) {
  const std::scoped_lock lock(cache.mutex);
  const auto found = cache.compiled.find(std::tuple(digest, capability, aligned));
  if (found != cache.compiled.end()) return found->second;
  const Cubin cubin =
      std::async(std::launch::async, CompileInTurn, std::string(source), capability, aligned);
  cache.compiled.emplace(Key(digest, capability, aligned), cubin);
  return cubin;
}

const std::vector<Driver::Function>* Loaded(const Record& record, int device, bool aligned) {
  const std::scoped_lock lock(cache.mutex);
  const auto found = cache.loaded.find(std::tuple(record.digest, device, aligned));
  return found == cache.loaded.end() ? nullptr : &found->second;
}

}  // namespace

void Prefetch(std::string_view digest, std::string_view source) {
  // XLA does not say yet which device will run the call. Nearly always there is one kind.
  static const std::set<int> capabilities = [] {
    std::set<int> kinds;
    const Driver& driver = Driver::Get();
    for (int i = 0; i < driver.DeviceCount(); ++i) kinds.insert(driver.Capability(i));
    return kinds;
  }();
  if (capabilities.size() == 1) Compiled(digest, source, *capabilities.begin(), true);
}

void Settle() {
  const std::scoped_lock lock(cache.mutex);
  for (const auto& [key, cubin] : cache.compiled) cubin.wait();
}

const std::vector<Driver::Function>& Functions(const Record& record, int device,
                                               Driver::Stream stream, bool aligned) {
  if (const auto* functions = Loaded(record, device, aligned)) return *functions;

  const Driver& driver = Driver::Get();
  const int capability = driver.Capability(device);
  const Cubin cubin = Compiled(record.digest, record.source, capability, aligned);
  try {
    cubin.get();
  } catch (...) {
    // Forget a failure, so that the next call can succeed once its cause is mended.
    const std::scoped_lock lock(cache.mutex);
    cache.compiled.erase(Key(record.digest, capability, aligned));
    throw;
  }

  const std::scoped_lock loading(cache.loading);
  if (const auto* functions = Loaded(record, device, aligned)) return *functions;
  std::vector<std::string> names;
  for (size_t i = 0; i < record.stage_count(); ++i) names.push_back(record.entry_point(i));
  auto functions = driver.Load(stream, cubin.get(), names);
  const std::scoped_lock lock(cache.mutex);
  return cache.loaded.emplace(Key(record.digest, device, aligned), functions).first->second;
}

}  // namespace jaxops
