// A block's consecutive rows of one array, in shared memory. Rows that are short and start anywhere
// in a vector move as whole vectors this way, and threads take their elements singly from here.
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

template <class Spec, class Operand>
struct Tile {
  using T = typename Operand::Element;
  using Index = typename Spec::Index;
  static constexpr int kWidth = 128 / kBits<T>;
  static constexpr u32 kSize = Spec::kThreads / Spec::kGroupThreads * Spec::kRowLength;
  static_assert(kSize % kWidth == 0);

  static JAXOPS_FN u8* memory() {
    __shared__ typename Vector<T, kWidth>::Words vectors[kSize / kWidth];
    return reinterpret_cast<u8*>(vectors);
  }

  // Calls `whole` for each vector of the `count` elements, and `single` for each one left over.
  template <class Whole, class Single>
  static JAXOPS_FN void for_each(u32 count, Whole whole, Single single) {
#pragma unroll
    for (u32 first = 0; first < kSize; first += Spec::kThreads * kWidth) {
      const u32 at = first + threadIdx.x * kWidth;
      if (at + kWidth <= count) whole(at);
    }
    if (threadIdx.x < count % kWidth) single(count / kWidth * kWidth + threadIdx.x);
  }

  // In the background.
  static JAXOPS_FN void fill(void* const* buffers, Index first, u32 count) {
    const auto whole = [&](u32 at) {
      Operand::template copy<kWidth>(Vector<T, 1>::address(memory(), at), buffers, first,
                                     Index(at));
    };
    const auto single = [&](u32 at) {
      Vector<T, 1>::put(memory(), at, Operand::template load<1>(buffers, first + at).words);
    };
    for_each(count, whole, single);
  }

  static JAXOPS_FN void flush(void* const* buffers, Index first, u32 count) {
    void* const array = buffers[Operand::kBuffer];
    const auto whole = [&](u32 at) {
      Vector<T, kWidth>::put(array, first + at, Vector<T, kWidth>::load(memory(), at).words);
    };
    const auto single = [&](u32 at) {
      Vector<T, 1>::put(array, first + at, Vector<T, 1>::load(memory(), at).words);
    };
    for_each(count, whole, single);
  }
};

}  // namespace jaxops
