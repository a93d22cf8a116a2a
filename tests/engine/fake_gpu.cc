// A GPU that only prints what it is asked to do, so that the real handlers run without one. This
// library is the driver, NVRTC, and a CPU handler that takes the real ones through XLA's stages.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "xla/ffi/api/c_api.h"

namespace {

XLA_FFI_Handler* handlers[3];
thread_local const char* stage = "background";

int Setting(const char* name) { return std::atoi(std::getenv(name)); }

int Say(const char* action, const char* what) {
  std::printf("%s: %s %s\n", stage, action, what);
  return std::fflush(stdout);
}

XLA_FFI_Error* Call(int index, XLA_FFI_CallFrame frame) {
  constexpr const char* kNames[] = {"prepare", "initialize", "execute"};
  XLA_FFI_Api api = {};
  std::memcpy(&api, frame.api,
              frame.api->struct_size < sizeof api ? frame.api->struct_size : sizeof api);
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = nullptr;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    args->device_ordinal = Setting("DEVICE");
    return nullptr;
  };
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage(XLA_FFI_ExecutionStage_PREPARE + index);
  stage = kNames[index];
  return handlers[index](&frame);
}

void Shorten(const XLA_FFI_Attrs& attributes, std::string_view name) {
  for (int i = 0; i < attributes.size; ++i) {
    if (name == std::string_view(attributes.names[i]->ptr, attributes.names[i]->len)) {
      --static_cast<XLA_FFI_ByteSpan*>(attributes.attrs[i])->len;
    }
  }
}

// A program, its cubin, its module and its functions are all one of these texts.
constexpr char kAligned[] = "aligned", kUnaligned[] = "unaligned";
const char* Form(bool aligned) { return aligned ? kAligned : kUnaligned; }

}  // namespace

extern "C" {

void Wrap(int index, XLA_FFI_Handler* handler) { handlers[index] = handler; }

// Two turns of a loop. In the second, the first operand lies SLIDE bytes into its array, which is
// the first result if IN_PLACE is 1. DAMAGE spoils the call after XLA has instantiated it.
XLA_FFI_Error* Run(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return handlers[2](frame);  // XLA asks for the version.
  if (Setting("DAMAGE")) Shorten(frame->attrs, "source");
  for (int index = 0; index < 3; ++index) {
    if (XLA_FFI_Error* error = Call(index, *frame)) return error;
    usleep(1000 * Setting("PAUSE_MILLISECONDS"));
  }
  void*& operand = static_cast<XLA_FFI_Buffer*>(frame->args.args[0])->data;
  void* const result = static_cast<XLA_FFI_Buffer*>(frame->rets.rets[0])->data;
  operand = static_cast<char*>(Setting("IN_PLACE") ? result : operand) + Setting("SLIDE");
  return Call(2, *frame);
}

// A handler from before any version that XLA supports.
XLA_FFI_Error* Ancient(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error* const error = handlers[2](frame);
  auto* const question = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  question->metadata->api_version.minor_version = 0;
  return error;
}

int cuDriverGetVersion(int* version) { return *version = Setting("DRIVER"), 0; }
int cuDeviceGetCount(int* count) { return *count = Setting("DEVICES"), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
// The first device is an sm_90, and the second an sm_80.
int cuDeviceGetAttribute(int* value, int which, int device) {
  return *value = which == 75 ? 9 - device : 0, 0;
}
int cuStreamGetCtx() { return 0; }
int cuCtxPushCurrent_v2() { return 0; }
int cuCtxPopCurrent_v2() { return 0; }

int cuModuleLoadData(const char** module, const char* cubin) {
  *module = Form(cubin != std::string_view(kUnaligned));
  return Say("load", *module);
}

int cuModuleGetFunction(const char** function, const char* module) { return *function = module, 0; }
int cuLaunchKernel(const char* function) { return Say("launch", function); }

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 99, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 2, 0; }
int nvrtcGetSupportedArchs(int* capabilities) {
  return capabilities[0] = 80, capabilities[1] = 90, 0;
}
int nvrtcCreateProgram(bool** aligned) { return *aligned = new bool(true), 0; }
int nvrtcDestroyProgram(bool** aligned) { return delete *aligned, 0; }

int nvrtcCompileProgram(bool* aligned, int count, const char** options) {
  if (Setting("DEVICES") > 1) Say("compile", std::strchr(options[0], '=') + 1);
  while (count--) *aligned &= options[count] != std::string_view("-DJAXOPS_UNALIGNED");
  Say("start", Form(*aligned));
  usleep(1000 * Setting("COMPILE_MILLISECONDS"));
  return Say("finish", Form(*aligned));
}

int nvrtcGetCUBINSize(bool*, size_t* size) { return *size = sizeof kUnaligned, 0; }
int nvrtcGetCUBIN(bool* aligned, char* cubin) { return std::strcpy(cubin, Form(*aligned)), 0; }
}
