// Compiles each kernel once for each kind of GPU, and loads it once on each device.
// Every function is safe to call from any thread.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/driver.h"
#include "runtime/record.h"

namespace jaxops {

// Starts compiling in the background, so that a program's kernels compile side by side.
void Prefetch(std::string_view digest, std::string_view source);

// Waits for what is compiling, since NVRTC must not be at work while the process exits.
void Settle();

// The kernel's entry points, one for each stage, on the device that `stream` belongs to.
const std::vector<Driver::Function>& Functions(const Record& record, int device,
                                               Driver::Stream stream, bool aligned);

}  // namespace jaxops
