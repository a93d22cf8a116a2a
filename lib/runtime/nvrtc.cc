#include "runtime/nvrtc.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "runtime/driver.h"
#include "runtime/shared_library.h"

namespace jaxops::nvrtc {
namespace {

constexpr int kOldestCapability = 75;
constexpr char kInstall[] =
    "jaxops compiles its kernels with NVRTC: install jaxops with the extra that matches your "
    "driver, [cuda13] or [cuda12], which bring nvidia-cuda-nvrtc and nvidia-cuda-nvrtc-cu12, or "
    "set JAXOPS_NVRTC to the path of libnvrtc.so.";

using Program = struct OpaqueProgram*;

// The few functions of nvrtc.h that we call. Each returns 0 on success.
struct Api : SharedLibrary {
  explicit Api(const std::string& path) : SharedLibrary(path, kInstall) {
    int minor = 0;
    Check("nvrtcVersion", &major, &minor);
    version = std::to_string(major) + "." + std::to_string(minor);

    // NVRTC opens this companion by name alone, which in CUDA 13.0's wheel works only once it is
    // loaded. If it is not beside NVRTC, NVRTC finds it elsewhere or says so.
    const std::string folder = path.substr(0, path.rfind('/') + 1);
    dlopen((folder + "libnvrtc-builtins.so." + version).c_str(), RTLD_NOW);
  }

  template <class... Arguments>
  int Call(const char* function, Arguments... arguments) const {
    return Find<int(Arguments...)>(function)(arguments...);
  }

  template <class... Arguments>
  void Check(const char* function, Arguments... arguments) const {
    if (const int status = Call(function, arguments...)) {
      throw std::runtime_error(std::string(function) + " failed with " +
                               Find<const char*(int)>("nvrtcGetErrorString")(status));
    }
  }

  std::string Read(Program program, const std::string& getter) const {
    size_t size = 0;
    Check((getter + "Size").c_str(), program, &size);
    std::string bytes(size, '\0');
    Check(getter.c_str(), program, bytes.data());
    return bytes;
  }

  bool Supports(int capability) const {
    int count = 0;
    Check("nvrtcGetNumSupportedArchs", &count);
    std::vector<int> capabilities(count);
    Check("nvrtcGetSupportedArchs", capabilities.data());
    return std::ranges::count(capabilities, capability);
  }

  int major = 0;
  std::string version;
};

struct Rejection : std::runtime_error {
  Rejection(const std::string& summary, const std::string& log)
      : std::runtime_error(summary + log), log(log) {}

  std::string log;
};

std::mutex path_mutex;
std::string library_path = "libnvrtc.so", older_path;

bool DriverRuns(int major) {
  try {
    return major <= Driver::Get().CudaVersion();
  } catch (const std::runtime_error&) {
    return true;  // Without a driver, nothing will be loaded.
  }
}

Api Open() {
  const std::scoped_lock lock(path_mutex);
  const Api api(library_path);
  return older_path.empty() || DriverRuns(api.major) ? api : Api(older_path);
}

}  // namespace

void Use(std::string path, std::string older) {
  const std::scoped_lock lock(path_mutex);
  library_path = std::move(path);
  older_path = std::move(older);
}

std::string Version() { return Open().version; }

std::string Compile(const std::string& source, int capability, bool aligned) {
  const std::string target = "sm_" + std::to_string(capability);
  if (capability < kOldestCapability) {
    throw std::runtime_error("this GPU is " + target + ", and the kernels need sm_" +
                             std::to_string(kOldestCapability) +
                             " or newer. Pass implementation=\"xla\" to run without them.");
  }
  const Api api = Open();
  if (!api.Supports(capability)) {
    const std::string package = api.major == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc";
    throw std::runtime_error("NVRTC " + api.version + " cannot compile for this GPU, " + target +
                             ". Upgrade " + package + ", or pass implementation=\"xla\".");
  }

  Program program = nullptr;
  api.Check("nvrtcCreateProgram", &program, source.c_str(), "jaxops.cu", 0, nullptr, nullptr);
  const auto destroy = [&](Program* owned) { api.Call("nvrtcDestroyProgram", owned); };
  const std::unique_ptr<Program, decltype(destroy)> owner(&program, destroy);

  // Without contraction, the error-free sums in pow stay error-free, and a value that the backward
  // kernel recomputes equals the forward one.
  // Only sm_90a has wgmma.
  const std::string architecture = "--gpu-architecture=" + target + (capability == 90 ? "a" : "");
  std::vector<const char*> options = {architecture.c_str(), "--std=c++17", "--fmad=false"};
  if (!aligned) options.push_back("-DJAXOPS_UNALIGNED");
  if (api.Call("nvrtcCompileProgram", program, int(options.size()), options.data())) {
    throw Rejection("NVRTC " + api.version + " could not compile a kernel for " + target +
                        ". Pass implementation=\"xla\" to run without it, and report this:\n",
                    api.Read(program, "nvrtcGetProgramLog").c_str());
  }
  return api.Read(program, "nvrtcGetCUBIN");
}

std::string Errors(const std::string& source, int capability) {
  try {
    Compile(source, capability, true);
    return "";
  } catch (const Rejection& rejection) {
    return rejection.log;
  }
}

}  // namespace jaxops::nvrtc
