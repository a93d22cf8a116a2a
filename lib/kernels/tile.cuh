// A block's consecutive rows of one array, in shared memory. Rows that are short and start anywhere
// in a vector move as whole vectors this way, and threads take their elements singly from here.
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

template <class Spec, class Operand>
struct Tile {
  using T = typename Operand::Element;
  using Index = typename Spec::Index;
  static constexpr int kLanes = 128 / kBits<T>;
  static constexpr u32 kSize = Spec::kThreads / Spec::kTeam * Spec::kWidth;
  static_assert(kSize % kLanes == 0);

  static JAXOPS_FN u8* memory() {
    __shared__ typename Pack<T, kLanes>::Words vectors[kSize / kLanes];
    return reinterpret_cast<u8*>(vectors);
  }

  // Calls `whole` for each vector of the `count` elements, and `single` for each one left over.
  template <class Whole, class Single>
  static JAXOPS_FN void for_each(u32 count, Whole whole, Single single) {
#pragma unroll
    for (u32 first = 0; first < kSize; first += Spec::kThreads * kLanes) {
      const u32 at = first + threadIdx.x * kLanes;
      if (at + kLanes <= count) whole(at);
    }
    if (threadIdx.x < count % kLanes) single(count / kLanes * kLanes + threadIdx.x);
  }

  // In the background.
  static JAXOPS_FN void fill(void* const* buffers, Index first, u32 count) {
    const auto whole = [&](u32 at) {
      Operand::template copy<kLanes>(Pack<T, 1>::address(memory(), at), buffers, first, Index(at));
    };
    const auto single = [&](u32 at) {
      Pack<T, 1>::put(memory(), at, Operand::template load<1>(buffers, first + at).words);
    };
    for_each(count, whole, single);
  }

  static JAXOPS_FN void flush(void* const* buffers, Index first, u32 count) {
    void* const array = buffers[Operand::kBuffer];
    const auto whole = [&](u32 at) {
      Pack<T, kLanes>::put(array, first + at, Pack<T, kLanes>::load(memory(), at).words);
    };
    const auto single = [&](u32 at) {
      Pack<T, 1>::put(array, first + at, Pack<T, 1>::load(memory(), at).words);
    };
    for_each(count, whole, single);
  }
};

}  // namespace jaxops
