// The attributes of a jaxops custom call: a kernel's whole source, and the record of its launches.
// Exported modules store them, so every version that was ever released must stay readable.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

// Format 1 is described in docs/architecture.md, and written by jaxops/cuda/call.py.
inline constexpr int64_t kFormatVersion = 1;

// A fault that the user can act on. Handlers turn it into an XLA error.
using Fault = std::runtime_error;

template <class Body>
ffi::Error Reporting(Body&& body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& fault) {
    return {ffi::ErrorCode::kFailedPrecondition, std::string("jaxops: ") + fault.what()};
  }
}

struct Stage {
  int64_t blocks, threads;
};

struct Record {
  using Words = ffi::Span<const int64_t>;

  std::string_view name, source, digest;
  Words stages, geometry, buffers;

  explicit Record(const ffi::Dictionary& attributes) {
    const auto version = Read<int64_t>(attributes, "version");
    if (version < 1 || version > kFormatVersion) {
      throw Fault("this custom call has format version " + std::to_string(version) +
                  ", and the installed jaxops reads versions 1 to " +
                  std::to_string(kFormatVersion) + ". Upgrade jaxops to run it.");
    }
    name = Read<std::string_view>(attributes, "name");
    source = Read<std::string_view>(attributes, "source");
    digest = Read<std::string_view>(attributes, "digest");
    stages = Read<Words>(attributes, "stages");
    geometry = Read<Words>(attributes, "geometry");
    buffers = Read<Words>(attributes, "buffers");
    if (stages.size() != 2 && stages.size() != 4) Refuse("it has neither one stage nor two");
  }

  size_t stage_count() const { return stages.size() / 2; }
  Stage stage(size_t i) const { return {stages[2 * i], stages[2 * i + 1]}; }
  std::string entry_point(size_t i) const { return std::string(name) + (i ? "_finish" : ""); }

  // The addresses of the operands and then the results, each checked against what the kernel was
  // planned for, since the kernel itself would read or write past the end of a shorter one.
  std::vector<void*> Addresses(ffi::RemainingArgs operands, ffi::RemainingRets results) const {
    const size_t count = operands.size() + results.size();
    if (buffers.size() != 2 * count) {
      Refuse("it has " + std::to_string(count) + " buffers where its kernel takes " +
             std::to_string(buffers.size() / 2));
    }
    std::vector<void*> addresses(count);
    for (size_t i = 0; i < count; ++i) {
      const ffi::AnyBuffer buffer = i < operands.size()
                                        ? *operands.get<ffi::AnyBuffer>(i)
                                        : **results.get<ffi::AnyBuffer>(i - operands.size());
      const auto type = int64_t(buffer.element_type()), size = int64_t(buffer.element_count());
      if (type != buffers[2 * i] || size != buffers[2 * i + 1]) {
        Refuse("buffer " + std::to_string(i) + " has " + Describe(type, size) +
               " where its kernel takes " + Describe(buffers[2 * i], buffers[2 * i + 1]));
      }
      addresses[i] = buffer.untyped_data();
    }
    return addresses;
  }

 private:
  static std::string Describe(int64_t type, int64_t size) {
    return std::to_string(size) + " elements of XLA type " + std::to_string(type);
  }

  [[noreturn]] static void Refuse(const std::string& reason) {
    throw Fault("a custom call does not match its attributes: " + reason +
                ". Lower or export the program again, and do not edit its custom calls.");
  }

  template <class T>
  static T Read(const ffi::Dictionary& attributes, std::string_view key) {
    auto value = attributes.get<T>(key);
    if (!value.has_value()) Refuse("`" + std::string(key) + "` is missing or has the wrong type");
    return *value;
  }
};

// Kernels move 16-byte vectors. XLA aligns its own buffers for that, but a buffer borrowed from
// another library may not be: then the same source is compiled with JAXOPS_UNALIGNED.
inline bool Aligned(const std::vector<void*>& addresses) {
  uintptr_t bits = 0;
  for (void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
  return bits % 16 == 0;
}

}  // namespace jaxops
