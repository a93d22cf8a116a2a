// A gather as an operand. To the templates it is an array of the gathered elements, so any plan
// serves it.
#pragma once

#include "kernels/view.cuh"

namespace jaxops {

// A table of `Length` slices, `Step` elements apart, and the array of type I that chooses among
// them. `Within` leads from an offset among the gathered elements to one in a slice, and `Entry` to
// one in the index. No index reads outside the table.
template <int Buffer, class T, Dims Along, class Within, u64 Length, u64 Step, int IndexBuffer,
          class I, class Entry>
struct Gathered : Input<Buffer, T, Along> {
  template <class Index>
  static JAXOPS_FN Index find(void* const* buffers, Index n) {
    const I index = Vector<I, 1>::load(buffers[IndexBuffer], Entry::at(n), Index(Entry::kStart))[0];
    const Index slice = kSigned<I> && index < I(0) ? 0 : u64(index) < Length ? index : Length - 1;
    return slice * Index(Step) + Within::at(n);
  }

  template <int N, class Index>
  static JAXOPS_FN Vector<T, N> load(void* const* buffers, Index offset, Index rise = 0) {
    constexpr int kGrain = Within::template kGrain<N>;
    Array<typename Vector<T, kGrain>::Words, N / kGrain> grains;
#pragma unroll
    for (int i = 0; i < N / kGrain; ++i) {
      const Index at = find<Index>(buffers, offset + rise + i * kGrain);
      grains[i] = Vector<T, kGrain>::load(buffers[Buffer], at).words;
    }
    return {bit_cast<typename Vector<T, N>::Words>(grains), 0};
  }

  template <int N, class Index>
  static JAXOPS_FN Vector<T, N> stream(void* const* buffers, Index offset, Index rise) {
    return load<N>(buffers, offset, rise);
  }

  template <int N, class Index>
  static JAXOPS_FN void copy(void* shared, void* const* buffers, Index offset, Index rise) {
    if constexpr (Within::template kGrain<N> == N) {
      const Index at = find<Index>(buffers, offset + rise);
      Input<Buffer, T, Along>::template copy<N>(shared, buffers, at, Index(0));
    } else {
      *static_cast<typename Vector<T, N>::Words*>(shared) = load<N>(buffers, offset, rise).words;
    }
  }
};

}  // namespace jaxops
