// The second launch of a sum: adds the parts that the first wrote, in a fixed order.
//
// The Spec has kFinishThreads, and kFinishBatch: the parts that a thread loads at once.
#pragma once

#include "kernels/reducer.cuh"

namespace jaxops {

template <class Spec, class Geometry, class = typename Spec::Sums>
struct Finish;

template <class Spec, class Geometry, class... Sums>
struct Finish<Spec, Geometry, List<Sums...>> {
  using Index = typename Spec::Index;
  static constexpr int kThreads = Spec::kFinishThreads, kBatch = Spec::kFinishBatch;
  static constexpr int kCount = sizeof...(Sums);

  void* const* buffers;
  const Geometry& geometry;

  template <class V>
  static JAXOPS_FN V* shared() {
    __shared__ V memory[kThreads];
    return memory;
  }

  // A block is `rows` threads to an element by `columns` elements.
  template <class S>
  static JAXOPS_FN void add_parts(const Geometry& geometry, S sum, u32 column_bits) {
    using V = typename S::Value;
    using R = typename S::Reducer;
    const Index block = blockIdx.x / kCount, blocks = gridDim.x / kCount;
    const Index parts = geometry.template parts<S>();
    const Index size = geometry.space.template size<S::kAlong>();
    if (parts == 1) return;

    const u32 columns = 1u << column_bits, rows = kThreads >> column_bits;
    const u32 row = threadIdx.x >> column_bits;

    V* const memory = shared<V>();
    for (Index first = block * columns; first < size; first += blocks * columns) {
      const Index element = first + (threadIdx.x & (columns - 1));
      V total = R::template start<V>();
      for (Index part = row; part < parts && element < size; part += kBatch * rows) {
        V batch[kBatch];  // All in flight at once.
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Index at = part + i * rows;
          batch[i] = at < parts ? sum.parts[at * size + element] : R::template none<V>();
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) total = R::of(total, batch[i]);
      }
      for (u32 half = rows / 2; half; half /= 2) {
        if (row >= half && row < 2 * half) memory[threadIdx.x] = total;
        __syncthreads();
        if (row < half) total = R::of(total, memory[threadIdx.x + half * columns]);
      }
      if (row == 0 && element < size) sum.store(element, total);
      if (rows > 1) __syncthreads();
    }
  }

  template <class S>
  JAXOPS_FN void finish(S sum, u32 turn) const {
    if (blockIdx.x % kCount != turn) return;
    const u32 bits = geometry.columns.bits(turn);
    for_one_of<kCount>([sum, bits, &geometry = geometry] { add_parts(geometry, sum, bits); });
  }

  // The blocks are dealt out to the sums in turn.
  JAXOPS_FN void run() const {
    u32 turn = 0;
    (finish(Sums::in(buffers), turn++), ...);
  }
};

}  // namespace jaxops
