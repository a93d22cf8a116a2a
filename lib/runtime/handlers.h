// The XLA FFI handlers of the custom call, one for each stage of an execution.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxopsInstantiate);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxopsPrepare);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxopsInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxopsExecute);
