// Compiles each kernel once for each kind of GPU, and loads it once on each device.
// Every function is safe to call from any thread.
//
// A kernel of format 1 has two forms, one for aligned buffers and one for any. Both are always
// made: a slice that moves with a loop's counter may be aligned in the first turn, which is all
// that XLA shows before it runs the program.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/driver.h"
#include "runtime/record.h"

namespace jaxops {

// Starts compiling in the background, so that a program's kernels compile side by side. The first
// does nothing unless this machine has a GPU of that compute capability.
void Prefetch(std::string_view digest, std::string_view source, int capability, bool any_alignment);
void Prefetch(const Record& record, int device);

// Leaves what has not started to whoever needs it, and waits for the rest, since NVRTC must not be
// at work while the process exits.
void Settle();

// Makes the kernel ready on the device that `stream` belongs to. It may wait for running kernels.
void Load(const Record& record, int device, Driver::Stream stream);

// A loaded kernel's entry points, one for each launch. It never waits for NVRTC or the device.
const std::vector<Driver::Function>& Functions(const Record& record, int device, bool aligned);

}  // namespace jaxops
