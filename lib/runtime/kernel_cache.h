// Compiles each kernel once for each kind of GPU, and loads it once on each device.
// Every function is safe to call from any thread.
#pragma once

#include <vector>

#include "runtime/driver.h"
#include "runtime/record.h"

namespace jaxops {

// Starts compiling in the background, so that a program's kernels compile side by side.
void Prefetch(const Record& record);

// The kernel's entry points, one for each stage, on the device that `stream` belongs to.
const std::vector<Driver::Function>& Functions(const Record& record, int device,
                                               Driver::Stream stream, bool aligned);

}  // namespace jaxops
