// XLA instantiates a call once, when it compiles or loads a program. At each run it prepares all of
// the program's calls, then initializes them all, then executes them. So kernels compile side by
// side, and are loaded before anything runs or is captured in a CUDA graph.
#include "runtime/handlers.h"

#include "runtime/kernel_cache.h"

namespace jaxops {
namespace {

// The state of a call that has been verified. XLA cannot serialise it, so it instantiates the call
// again when it loads an executable. For a call with no state it would skip that.
class Verified {
 public:
  // A mark that XLA refuses is no fault: the call is then verified at each run.
  static void Mark(const ffi::Context& context) {
    static Verified mark;
    XLA_FFI_State_Set_Args args = {XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr,       context.ctx(),
                                   XLA_FFI_ExecutionStage_INSTANTIATE, Type(context), &mark};
    Succeeded(context, context.api()->XLA_FFI_State_Set(&args));
  }

  static bool IsMarked(const ffi::Context& context) {
    XLA_FFI_State_Get_Args args = {XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr,       context.ctx(),
                                   XLA_FFI_ExecutionStage_INSTANTIATE, Type(context), nullptr};
    return Succeeded(context, context.api()->XLA_FFI_State_Get(&args));
  }

 private:
  // It is registered at first use, with the XLA that calls us: a plugin has a registry of its own.
  static XLA_FFI_TypeId* Type(const ffi::Context& context) {
    static XLA_FFI_TypeId type = [&] {
      static constexpr XLA_FFI_TypeInfo kInfo = {XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                                 /*deleter=*/[](void*) {}};
      XLA_FFI_TypeId id = {};
      Succeeded(context, ffi::Ffi::RegisterTypeId(context.api(), "jaxops_verified", &id, &kInfo));
      return id;
    }();
    return &type;
  }

  static bool Succeeded(const ffi::Context& context, XLA_FFI_Error* error) {
    XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    if (error) context.api()->XLA_FFI_Error_Destroy(&args);
    return !error;
  }
};

// It may run in a compiler with no GPU, so it needs neither the driver nor NVRTC.
ffi::Error Instantiate(ffi::Context context, ffi::RemainingArgs, ffi::RemainingRets,
                       ffi::Dictionary attributes) {
  return Reporting([&] {
    Record(attributes).Verify();
    Verified::Mark(context);
  });
}

ffi::Error Prepare(ffi::Context context, int32_t device, ffi::RemainingArgs, ffi::RemainingRets,
                   ffi::Dictionary attributes) {
  return Reporting([&] {
    const Record record(attributes);
    // An executable that an earlier jaxops stored is loaded with no state, and not instantiated.
    if (!Verified::IsMarked(context)) record.Verify();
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
    const auto& functions = Functions(record, device, record.Aligned(addresses));
    const Driver& driver = Driver::Get();
    std::vector<TensorMap> maps = record.TensorMaps(
        addresses, [&](TensorMap& map, const Tensor& tensor) { driver.Encode(map, tensor); });
    void* arguments[] = {addresses.data(), record.SecondArgument(maps)};
    for (size_t i = 0; i < record.grid_count(); ++i) {
      const auto [blocks, threads] = record.grid(i);
      if (!blocks) continue;
      driver.Launch(functions.at(i), blocks, threads, record.shared_bytes, stream, arguments);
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxopsInstantiate, jaxops::Instantiate,
    ffi::Ffi::BindInstantiate().Ctx().RemainingArgs().RemainingRets().Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxopsPrepare, jaxops::Prepare,
                              ffi::Ffi::Bind<ffi::ExecutionStage::kPrepare>()
                                  .Ctx()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxopsInitialize, jaxops::Initialize,
                              jaxops::OnDevice<ffi::ExecutionStage::kInitialize>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxopsExecute, jaxops::Execute,
                              jaxops::OnDevice<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});
