// Operands that a kernel sees only a part of, or sees in another order. To the templates each is an
// array of just those elements, so any plan serves it, and a view only moves the offsets.
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

// A negative step runs along the axis from its end.
template <u64 Extent, i64 Step>
struct Stride {};

template <class Index>
JAXOPS_FN Index strided_offset(Index, List<>) {
  return 0;
}

template <class Index, u64 Extent, i64 Step, class... Outer>
JAXOPS_FN Index strided_offset(Index n, List<Stride<Extent, Step>, Outer...>) {
  const Index at = sizeof...(Outer) ? n % Index(Extent) : n;
  const Index own = Step < 0 ? (Index(Extent - 1) - at) * Index(-Step) : at * Index(Step);
  return own + strided_offset(n / Index(Extent), List<Outer...>{});
}

// The strides come innermost first. `Grain` consecutive elements are always an aligned vector in
// memory, in which they lie backwards if `Backwards`. A wider vector moves grain by grain.
template <u64 Start, int Grain, bool Backwards, class... Strides>
struct View {
  static constexpr u64 kStart = Start;
  static constexpr bool kBackwards = Backwards;
  template <int N>
  static constexpr int kGrain = N < Grain ? N : Grain;

  // From kStart on.
  template <class Index>
  static JAXOPS_FN Index at(Index n) {
    return strided_offset(n, List<Strides...>{});
  }

  // The same, for a load. A gather's view reads its index from the buffers.
  template <class Index>
  static JAXOPS_FN Index find(void* const*, Index n) {
    return at(n);
  }
};

template <int Buffer, class T, Dims Along, class Seen>
struct InputThrough : Input<Buffer, T, Along> {
  using Plain = Input<Buffer, T, Along>;

  template <int N, class Index>
  static JAXOPS_FN Vector<T, N> load(void* const* buffers, Index offset, Index rise = 0) {
    constexpr int kGrain = Seen::template kGrain<N>;
    Array<typename Vector<T, kGrain>::Words, N / kGrain> grains;
#pragma unroll
    for (int i = 0; i < N / kGrain; ++i) {
      const Index lowest = offset + rise + i * kGrain + Seen::kBackwards * (kGrain - 1);
      grains[i] =
          Plain::template load<kGrain>(buffers, Seen::find(buffers, lowest), Index(Seen::kStart))
              .words;
      if constexpr (Seen::kBackwards) grains[i] = reversed<kGrain>(grains[i]);
    }
    return {bit_cast<typename Vector<T, N>::Words>(grains), 0};
  }

  template <int N, class Index>
  static JAXOPS_FN Vector<T, N> stream(void* const* buffers, Index offset, Index rise) {
    return load<N>(buffers, offset, rise);
  }

  template <int N, class Index>
  static JAXOPS_FN void copy(void* shared, void* const* buffers, Index offset, Index rise) {
    if constexpr (Seen::template kGrain<N> == N && !Seen::kBackwards) {
      Plain::template copy<N>(shared, buffers, Seen::find(buffers, offset + rise),
                              Index(Seen::kStart));
    } else {
      *static_cast<typename Vector<T, N>::Words*>(shared) = load<N>(buffers, offset, rise).words;
    }
  }

  template <int N, class Words>
  static JAXOPS_FN Words reversed(Words words) {
    const auto before = bit_cast<Array<Unsigned<kBits<T>>, N>>(words);
    auto after = before;
#pragma unroll
    for (int i = 0; i < N; ++i) after[i] = before[N - 1 - i];
    return bit_cast<Words>(after);
  }
};

// Several may share a buffer. None is backwards, since a graph flips what it loads.
template <int Buffer, class T, class V, class Seen>
struct OutputThrough {
  using Value = V;
  static constexpr bool kSummed = false;

  template <int N, class Index>
  static JAXOPS_FN void store(void* const* buffers, Index offset, const Array<V, N>& elements,
                              Index rise = 0) {
    constexpr int kGrain = Seen::template kGrain<N>;
#pragma unroll
    for (int first = 0; first < N; first += kGrain) {
      Array<V, kGrain> grain;
#pragma unroll
      for (int i = 0; i < kGrain; ++i) grain[i] = elements[first + i];
      Output<Buffer, T, V>::store(buffers, Seen::at(offset + rise + first), grain,
                                  Index(Seen::kStart));
    }
  }
};

// Two unrolled indices whose elements alternate in memory move as one array of integers, each of
// which holds a pair.
template <class T, int Which, class Bits>
JAXOPS_FN Register<T> of_pair(Bits bits) {
  return decode<T>(bits >> Which * kBits<T>);
}

template <class T>
JAXOPS_FN Unsigned<2 * kBits<T>> as_pair(Register<T> first, Register<T> second) {
  if constexpr (kHalf<T> || kFloat8<T>) {
    return encode_pair<T>(first, second);
  } else {
    return encode<T>(first) | Unsigned<2 * kBits<T>>(encode<T>(second)) << kBits<T>;
  }
}

}  // namespace jaxops
