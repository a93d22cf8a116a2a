// The attributes of a jaxops custom call: a kernel's whole source, and the record of its launches.
// Exported modules store them, so every version that was ever released must stay readable.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/sha256.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

// The formats are described in docs/architecture.md, and written by jaxops/cuda/record.py.
inline constexpr int64_t kFormatVersion = 2;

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

struct Grid {
  int64_t blocks, threads;
};

// A dense array, as the copy engine is to see it. The extents start with the innermost, and a box
// is 128 bytes of the first by `rows` of the third.
struct Tensor {
  void* address;
  uint64_t element_bytes, extents[4], rows;
};

struct alignas(64) TensorMap {
  uint64_t words[16];
};

struct Record {
  using Words = ffi::Span<const int64_t>;

  int64_t version;
  std::string_view name, source, digest;
  Words stages, geometry, buffers;  // The format calls the grids of the launches `stages`.
  Words tensors;                    // From version 2 on, as is the next.
  int64_t shared_bytes = 0;
  std::optional<uint64_t> checksum;
  std::string assertions;  // To be compiled after the source, if there is no checksum.

  explicit Record(const ffi::Dictionary& attributes) {
    version = Read<int64_t>(attributes, "version");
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
    if (version > 1) {
      tensors = Read<Words>(attributes, "tensors");
      shared_bytes = Read<int64_t>(attributes, "shared_bytes");
    }
    if (version > 1 || attributes.contains("checksum")) {
      checksum = Read<int64_t>(attributes, "checksum");
    } else {
      assertions = Assertions();
    }
  }

  size_t grid_count() const { return stages.size() / 2; }
  Grid grid(size_t i) const { return {stages[2 * i], stages[2 * i + 1]}; }
  std::string entry_point(size_t i) const { return std::string(name) + (i ? "_finish" : ""); }

  bool takes_any_alignment() const { return version == 1; }

  // Refuses attributes that disagree with each other. It hashes each source only once.
  void Verify() const {
    for (size_t i = 0; i < grid_count(); ++i) {
      const auto [blocks, threads] = grid(i);
      if (blocks < (i ? 0 : 1) || blocks > INT32_MAX || threads < 1 || threads > 1024) {
        Refuse("a stage has " + std::to_string(blocks) + " blocks of " + std::to_string(threads) +
               " threads");
      }
    }
    if (checksum && *checksum != Checksum()) Refuse("they do not add up to their `checksum`");

    static std::mutex mutex;
    static auto& sources = *new std::map<std::string, std::string, std::less<>>;  // By digest.
    const std::scoped_lock lock(mutex);
    const auto known = sources.find(digest);
    if (known != sources.end() && known->second == source) return;
    if (Sha256(std::string(source)) != digest) Refuse("`digest` is not that of `source`");
    sources.emplace(digest, source);
  }

  // `log` is what the compiler said of the source and the assertions.
  static void RefuseIfAnAssertionFailed(std::string_view log) {
    if (log.find(kMismatch) != log.npos) Refuse(kMismatch);
  }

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
    RefuseOverlap(addresses, operands.size());
    return addresses;
  }

  // Kernels move 16-byte vectors. XLA aligns whole buffers for that, but hands over a slice where
  // it lies, at any byte. Then the kernel's other form runs, which is compiled with
  // JAXOPS_UNALIGNED. A kernel without that form stands behind a barrier, through which XLA passes
  // no slice.
  bool Aligned(const std::vector<void*>& addresses) const {
    uintptr_t bits = 0;
    for (void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
    if (bits % 16 && !takes_any_alignment()) Refuse("a buffer is not aligned to 16 bytes");
    return bits % 16 == 0;
  }

  // One for each of `tensors`, which `encode` fills in. There is a spare, since C++ has no empty
  // argument.
  template <class Encode>
  std::vector<TensorMap> TensorMaps(const std::vector<void*>& addresses, Encode encode) const {
    constexpr size_t kWords = 6;  // The buffer, its extents, and the rows of a box.
    std::vector<TensorMap> maps(version > 1 ? std::max<size_t>(tensors.size() / kWords, 1) : 0);
    for (size_t i = 0; i < tensors.size() / kWords; ++i) {
      const auto* word = reinterpret_cast<const uint64_t*>(tensors.begin()) + kWords * i;
      void* const address = addresses.at(word[0]);
      const uint64_t bytes = ffi::ByteWidth(ffi::DataType(buffers[2 * word[0]]));
      encode(maps[i], Tensor{address, bytes, {word[1], word[2], word[3], word[4]}, word[5]});
    }
    return maps;
  }

  void* SecondArgument(std::vector<TensorMap>& maps) const {
    return version > 1 ? static_cast<void*>(maps.data()) : const_cast<int64_t*>(geometry.begin());
  }

 private:
  static constexpr char kMismatch[] =
      "`stages`, `geometry` or `buffers` is not what its kernel takes";

  // FNV-1a over each attribute's length and elements, as jaxops/cuda/runtime.py computes it.
  uint64_t Checksum() const {
    uint64_t sum = 0xcbf29ce484222325;
    const auto add = [&](uint64_t word) { sum = (sum ^ word) * 0x100000001b3; };
    const auto add_each = [&](const auto&... parts) {
      ((add(parts.size()), std::ranges::for_each(parts, add)), ...);
    };
    add_each(name, digest, stages, geometry, buffers);
    if (version > 1) add_each(tensors, Words(&shared_bytes, 1));
    return sum;
  }

  // Every source that was stored without a checksum ends with `using Buffers = ` and then its
  // entry points, each as `__launch_bounds__(threads[, blocks])\nname(`. The compiler knows what
  // those take.
  std::string Assertions() const {
    std::string claims = "Takes<decltype(" + std::string(name) + "), " +
                         std::to_string(buffers.size() / 2) + ", " +
                         std::to_string(geometry.size()) + ">";
    const std::string_view ending =
        source.substr(std::min(source.rfind("\nusing Buffers = "), source.size()));
    for (size_t i = 0; i < 2; ++i) {
      const size_t entry = ending.find(")\n" + entry_point(i) + "(");
      if ((entry != ending.npos) != (i < grid_count())) {
        Refuse("`name` and `stages` do not list the entry points of `source`");
      }
      if (entry == ending.npos) break;
      const size_t bounds = ending.rfind('(', entry) + 1;
      const auto threads = ending.substr(bounds, ending.find_first_of(",)", bounds) - bounds);
      claims += " && " + std::string(threads) + " == " + std::to_string(grid(i).threads);
    }
    return "template <class, int, int> constexpr bool Takes = false;\n"
           "template <class B, class G>\n"
           "constexpr bool Takes<void(B, G), int(sizeof(B) / 8), int(sizeof(G) / 8)> = true;\n"
           "static_assert(" +
           claims + ", \"" + kMismatch + "\");\n";
  }

  // A kernel may write a result over the very elements that it reads, but over no others. XLA's
  // dynamic-slice fusion asks for that in `x.at[1:].set(f(x[:-1]))` unless a barrier follows the
  // call.
  void RefuseOverlap(const std::vector<void*>& addresses, size_t first_result) const {
    const auto bytes = [&](size_t i) {
      using enum ffi::DataType;
      const auto type = ffi::DataType(buffers[2 * i]);
      const bool packed = type == U1 || type == U2 || type == U4;
      const auto start = reinterpret_cast<uintptr_t>(addresses[i]);
      return std::pair(start, start + (packed ? 0 : buffers[2 * i + 1] * ffi::ByteWidth(type)));
    };
    for (size_t result = first_result; result < addresses.size(); ++result) {
      const auto written = bytes(result);
      for (size_t operand = 0; operand < first_result; ++operand) {
        const auto read = bytes(operand);
        if (read != written &&
            std::max(read.first, written.first) < std::min(read.second, written.second)) {
          throw Fault(
              "XLA placed a kernel's result over part of its operand. Pass the result through "
              "jax.lax.optimization_barrier before storing it into the array that was sliced.");
        }
      }
    }
  }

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

}  // namespace jaxops
