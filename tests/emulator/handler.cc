// A CPU handler for the jaxops custom call. It reads the same record as the CUDA handler, has the
// host compiler build the same source over cuda.h, and runs the same launches.
#include <unistd.h>

#include <cfenv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>

#include "runtime/record.h"
#include "runtime/shared_library.h"

namespace jaxops {
namespace {

using Launch = void(unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments);

std::string folder, compiler;

std::string Quoted(const std::string& path) { return " '" + path + "'"; }

const SharedLibrary& Compiled(const Record& record, bool aligned) {
  static std::mutex mutex;
  static std::map<std::string, SharedLibrary> libraries;
  const std::scoped_lock lock(mutex);
  const std::string digest = record.assertions.empty()
                                 ? std::string(record.digest)
                                 : Sha256(std::string(record.digest) + record.assertions);
  const std::string path = folder + "/" + digest + (aligned ? ".so" : "u.so");
  if (!std::filesystem::exists(path)) {
    const std::string draft = path + std::to_string(getpid());  // Other processes share the folder.
    std::ofstream source(draft + ".cc");
    source << (aligned ? "" : "#define JAXOPS_UNALIGNED\n") << record.source << record.assertions;
    for (size_t i = 0; i < record.grid_count(); ++i) {
      source << "EMULATE(grid" << i << ", " << record.entry_point(i) << ")\n";
    }
    source.close();
    const std::string command = compiler + Quoted(draft + ".cc") + " -o" + Quoted(draft);
    const bool failed = std::system((command + " 2>" + Quoted(draft + ".log")).c_str());
    std::string log;
    std::getline(std::ifstream(draft + ".log"), log, '\0');
    std::filesystem::remove(draft + ".log");
    if (failed) {
      Record::RefuseIfAnAssertionFailed(log);
      throw Fault("the emulator could not compile " + draft + ".cc:\n" + log);
    }
    std::filesystem::remove(draft + ".cc");
    std::filesystem::rename(draft, path);
  }
  return libraries.try_emplace(path, path, "").first->second;
}

ffi::Error Execute(ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Reporting([&] {
    const Record record(attributes);
    record.Verify();
    std::vector<void*> addresses = record.Addresses(operands, results);
    const SharedLibrary& library = Compiled(record, record.Aligned(addresses));
    std::vector<TensorMap> maps = record.TensorMaps(
        addresses,
        [](TensorMap& map, const Tensor& tensor) { memcpy(&map, &tensor, sizeof tensor); });
    void* arguments[] = {addresses.data(), record.SecondArgument(maps)};

    std::fenv_t flushing;  // XLA's threads flush subnormals; a GPU does not.
    std::fegetenv(&flushing);
    std::fesetenv(FE_DFL_ENV);
    for (size_t i = 0; i < record.grid_count(); ++i) {
      const auto [blocks, threads] = record.grid(i);
      library.Find<Launch>(i ? "grid1" : "grid0")(blocks, threads, record.shared_bytes, arguments);
    }
    std::fesetenv(&flushing);
  });
}

}  // namespace
}  // namespace jaxops

extern "C" void Configure(const char* folder, const char* compiler) {
  jaxops::folder = folder;
  jaxops::compiler = compiler;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Emulate, jaxops::Execute,
                              xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
