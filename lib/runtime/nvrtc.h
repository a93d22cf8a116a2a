// Compiles kernel source to machine code. It needs NVRTC, but no GPU and no driver.
#pragma once

#include <string>

namespace jaxops::nvrtc {

// Names the library that later calls use. Python finds it, since it usually lies in a wheel.
// Unless `older` is empty, it serves in place of a library that is too new for the driver.
void Use(std::string path, std::string older);

// NVRTC's version, such as "13.0".
std::string Version();

// The cubin for a compute capability such as 90. Any number of threads may call this at once.
std::string Compile(const std::string& source, int capability, bool aligned);

// The compiler's log if it rejects the source, and otherwise nothing.
std::string Errors(const std::string& source, int capability);

}  // namespace jaxops::nvrtc
