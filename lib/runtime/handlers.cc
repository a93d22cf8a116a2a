// XLA prepares all of a program's calls, then initializes them all, then executes them. So kernels
// compile side by side, and are loaded before anything runs or is captured in a CUDA graph.
#include "runtime/handlers.h"

#include "runtime/kernel_cache.h"

namespace jaxops {
namespace {

ffi::Error Prepare(int32_t device, ffi::RemainingArgs, ffi::RemainingRets,
                   ffi::Dictionary attributes) {
  return Reporting([&] {
    const Record record(attributes);
    record.Verify();
    Prefetch(record, std::max(device, 0));  // XLA says -1 if it does not know yet.
  });
}

ffi::Error Initialize(Driver::Stream stream, int32_t device, ffi::RemainingArgs, ffi::RemainingRets,
                      ffi::Dictionary attributes) {
  return Reporting([&] { Load(Record(attributes), device, stream); });
}

// Allocates no device memory and waits for nothing, as a CUDA graph requires. Nor does it load: a
// load waits for running kernels, one of which may be a collective that waits for this thread.
ffi::Error Execute(Driver::Stream stream, int32_t device, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Reporting([&] {
    const Record record(attributes);
    std::vector<void*> addresses = record.Addresses(operands, results);
    const auto& functions = Functions(record, device, Aligned(addresses));
    void* arguments[] = {addresses.data(), const_cast<int64_t*>(record.geometry.begin())};
    for (size_t i = 0; i < record.stage_count(); ++i) {
      const auto [blocks, threads] = record.stage(i);
      if (blocks) Driver::Get().Launch(functions.at(i), blocks, threads, stream, arguments);
    }
  });
}

template <ffi::ExecutionStage Stage>
auto OnDevice() {
  return ffi::Ffi::Bind<Stage>()
      .template Ctx<ffi::PlatformStream<Driver::Stream>>()
      .template Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

}  // namespace
}  // namespace jaxops

namespace ffi = xla::ffi;

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxopsPrepare, jaxops::Prepare,
                              ffi::Ffi::Bind<ffi::ExecutionStage::kPrepare>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxopsInitialize, jaxops::Initialize,
                              jaxops::OnDevice<ffi::ExecutionStage::kInitialize>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxopsExecute, jaxops::Execute,
                              jaxops::OnDevice<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});
