// The few functions of the CUDA driver's API that we call, declared here so that building needs no
// CUDA toolkit. Nothing refers to a current or default device: each call names its own.
#pragma once

#include <string>
#include <vector>

#include "runtime/record.h"
#include "runtime/shared_library.h"

namespace jaxops {

class Driver : SharedLibrary {
 public:
  using Stream = struct OpaqueStream*;
  using Function = struct OpaqueFunction*;

  static const Driver& Get() {
    static const Driver driver;
    return driver;
  }

  // The newest major version of CUDA that the driver runs.
  int CudaVersion() const {
    int version = 0;
    Check("cuDriverGetVersion", &version);
    return version / 1000;
  }

  int DeviceCount() const {
    int count = 0;
    Check("cuDeviceGetCount", &count);
    return count;
  }

  // Such as 90, for sm_90.
  int Capability(int ordinal) const {
    constexpr int kMajor = 75, kMinor = 76;  // Values of CUdevice_attribute.
    int device = 0, major = 0, minor = 0;
    Check("cuDeviceGet", &device, ordinal);
    Check("cuDeviceGetAttribute", &major, kMajor, device);
    Check("cuDeviceGetAttribute", &minor, kMinor, device);
    return 10 * major + minor;
  }

  // Loads a cubin onto the stream's device, for the life of the process.
  std::vector<Function> Load(Stream stream, const std::string& cubin,
                             const std::vector<std::string>& names, int shared_bytes) const {
    constexpr int kMostDynamicShared = 8;  // A value of CUfunction_attribute.
    void *context = nullptr, *module = nullptr;
    Check("cuStreamGetCtx", stream, &context);
    Check("cuCtxPushCurrent_v2", context);
    const int status = Find<int(void**, const void*)>("cuModuleLoadData")(&module, cubin.data());
    Check("cuCtxPopCurrent_v2", &context);
    Explain(status, "loading a kernel",
            ". If NVRTC's CUDA version is newer than the driver's, upgrade the driver or set "
            "JAXOPS_NVRTC to an older libnvrtc.so.");

    std::vector<Function> functions(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      Check("cuModuleGetFunction", &functions[i], module, names[i].c_str());
      if (shared_bytes) Check("cuFuncSetAttribute", functions[i], kMostDynamicShared, shared_bytes);
    }
    return functions;
  }

  // The copy engine only moves the elements, so it takes them for unsigned integers.
  void Encode(TensorMap& map, const Tensor& tensor) const {
    constexpr int kNoInterleave = 0, kSwizzle128 = 3, kPromote128 = 2, kFillZeros = 0;
    const int type = tensor.element_bytes / 2;  // UINT16 is 1, and UINT32 is 2.
    uint64_t strides[3], bytes = tensor.element_bytes;
    for (int i = 0; i < 3; ++i) strides[i] = bytes *= tensor.extents[i];
    const uint32_t box[] = {uint32_t(128 / tensor.element_bytes), 1, uint32_t(tensor.rows), 1};
    const uint32_t steps[] = {1, 1, 1, 1};
    // Drivers before CUDA 12 lack it, and never get here.
    static auto* const encode =
        Find<int(TensorMap*, int, int, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                 const uint32_t*, int, int, int, int)>("cuTensorMapEncodeTiled");
    Explain(encode(&map, type, 4, tensor.address, tensor.extents, strides, box, steps,
                   kNoInterleave, kSwizzle128, kPromote128, kFillZeros),
            "cuTensorMapEncodeTiled");
  }

  void Launch(Function function, unsigned blocks, unsigned threads, unsigned shared_bytes,
              Stream stream, void** arguments) const {
    Explain(
        launch_(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, arguments, nullptr),
        "cuLaunchKernel");
  }

 private:
  using LaunchKernel = int(Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                           unsigned, Stream, void**, void**);

  Driver()
      : SharedLibrary("libcuda.so.1", "Install NVIDIA's driver, or pass implementation=\"xla\"."),
        launch_(Find<LaunchKernel>("cuLaunchKernel")) {}

  void Explain(int status, const char* action, const char* remedy = "") const {
    if (status == 0) return;
    const char* name = nullptr;
    Find<int(int, const char**)>("cuGetErrorName")(status, &name);
    throw std::runtime_error(std::string(action) + " failed with " +
                             (name ? name : std::to_string(status)) + remedy);
  }

  template <class... Arguments>
  void Check(const char* function, Arguments... arguments) const {
    Explain(Find<int(Arguments...)>(function)(arguments...), function);
  }

  LaunchKernel* launch_;
};

}  // namespace jaxops
