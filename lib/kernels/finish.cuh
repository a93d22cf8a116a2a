// The second stage of a sum: adds the parts that Reduce wrote, in a fixed order.
#pragma once

#include "kernels/sum.cuh"

namespace jaxops {

constexpr int kFinishThreads = 512;

template <class Spec, class = typename Spec::Sums>
struct Finish;

template <class Spec, class... Sums>
struct Finish<Spec, List<Sums...>> {
  using Geometry = Tiling<Spec>;
  using Index = typename Spec::Index;
  static constexpr int kBatch = 8, kFewBlocks = 64, kCount = sizeof...(Sums);

  void* const* buffers;
  const Geometry& geometry;

  template <class V>
  static JAXOPS_FN V* shared() {
    __shared__ V memory[kFinishThreads];
    return memory;
  }

  // A block is `rows` threads to an element by `columns` elements.
  template <class S>
  static JAXOPS_FN void add_parts(const Geometry& geometry, S sum) {
    using V = typename S::Value;
    const Index block = blockIdx.x / kCount, blocks = gridDim.x / kCount;
    const Index parts = geometry.template parts<S>();
    const Index size = geometry.space.template size<S::kAlong>();
    if (parts == 1) return;

    // Aim at one batch a thread. Fewer than eight columns waste part of each sector of memory,
    // which pays only while there are too few blocks to fill the GPU.
    u32 column_bits = 9;
    static_assert(kFinishThreads == 1 << 9);
    while (column_bits > 0 && Index(kBatch * kFinishThreads) >> column_bits < parts &&
           (column_bits > 3 || size >> column_bits < kFewBlocks)) {
      --column_bits;
    }
    const u32 columns = 1u << column_bits, rows = kFinishThreads >> column_bits;
    const u32 row = threadIdx.x >> column_bits;

    V* const memory = shared<V>();
    for (Index first = block * columns; first < size; first += blocks * columns) {
      const Index element = first + (threadIdx.x & (columns - 1));
      V total = 0;
      for (Index part = row; part < parts && element < size; part += kBatch * rows) {
        V batch[kBatch];  // All in flight at once.
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Index at = part + i * rows;
          batch[i] = at < parts ? sum.parts[at * size + element] : 0;
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) total += batch[i];
      }
      for (u32 half = rows / 2; half; half /= 2) {
        if (row >= half && row < 2 * half) memory[threadIdx.x] = total;
        __syncthreads();
        if (row < half) total += memory[threadIdx.x + half * columns];
      }
      if (row == 0 && element < size) sum.store(element, total);
      if (rows > 1) __syncthreads();
    }
  }

  template <class S>
  JAXOPS_FN void finish(S sum) const {
    for_one_of<kCount>([sum, &geometry = geometry] { add_parts(geometry, sum); });
  }

  // The blocks are dealt out to the sums in turn.
  JAXOPS_FN void run() const {
    u32 turn = 0;
    ((blockIdx.x % kCount == turn++ ? finish(Sums::in(buffers)) : void()), ...);
  }
};

}  // namespace jaxops
