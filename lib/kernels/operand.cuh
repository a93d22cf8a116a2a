// How a kernel's arrays lie in its index space, and the arithmetic that finds their elements.
//
// Python describes each kernel by a `Spec` (see jaxops/cuda/source.py) with these members:
//   Index             u32, or u64 from 2**31 elements on
//   kRank             the dimensions of the index space
//   kFixed            whether the geometry is known while compiling, and not an argument
//   kThreads          the threads of a block
//   kLanes, kPacks    a thread works on kPacks packs of kLanes consecutive elements at a time
//   kPackDims         the dimensions whose coordinate can change within a pack
//   Inputs, Outputs   Lists of the operands below
//   body<Fast>(...)  the scalar program: a FastPath, inputs by value, then outputs by reference
//   kHasFastPath            whether the program has a hasty form
#pragma once

#include "kernels/math.cuh"
#include "kernels/pack.cuh"

namespace jaxops {

// A set of dimensions, as bits: dimension 0, the outermost, is the lowest.
using Dims = u64;

JAXOPS_FN constexpr bool has(Dims dims, int d) { return dims >> d & 1; }

template <int Count>
constexpr Dims kFirstDims = ~0ull >> (64 - Count);

template <class...>
struct List {};

template <int Count>
struct Buffers {
  void* at[Count];
};

// An extent, with the constants that divide by it: Granlund and Montgomery's multiply and shift,
// for dividends below half of Index's range. Every launch argument is a 64-bit word.
template <class Index>
struct Divisor {
  u64 extent, multiplier, shift;

  JAXOPS_FN operator Index() const { return Index(extent); }

  // Returns n's remainder, and leaves the quotient in n.
  JAXOPS_FN Index peel(Index& n) const {
    Index high;
    if constexpr (sizeof(Index) == 4) {
      high = u64(n) * u32(multiplier) >> 32;
    } else {
      high = __umul64hi(n, multiplier);
    }
    const Index quotient = (high + n) >> u32(shift);
    const Index remainder = n - quotient * Index(extent);
    n = quotient;
    return remainder;
  }
};

// A row-major box of extents. A method's `Among` restricts the box to those dimensions.
template <class Spec>
struct Box {
  using Index = typename Spec::Index;
  static constexpr int kRank = Spec::kRank;
  using Point = Lanes<Index, kRank>;
  static constexpr Dims kAll = kFirstDims<kRank>;

  Divisor<Index> extent[kRank];

  template <Dims Among = kAll>
  JAXOPS_FN Index size() const {
    Index size = 1;
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      if (has(Among, d)) size *= extent[d];
    }
    return size;
  }

  // The n-th point. An n beyond the box overflows the outermost coordinate.
  template <Dims Among = kAll>
  JAXOPS_FN Point point(Index n) const {
    Point point = {};
#pragma unroll
    for (int d = kRank - 1; d >= 0; --d) {
      const bool outermost = (Among & ((1ull << d) - 1)) == 0;
      if (has(Among, d)) point[d] = outermost ? n : extent[d].peel(n);
    }
    return point;
  }

  // The inverse of point(): where an array that varies along `Among` keeps the point's element.
  template <Dims Among = kAll>
  JAXOPS_FN Index offset(const Point& point) const {
    Index offset = 0;
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      if (has(Among, d)) offset = offset * extent[d] + point[d];
    }
    return offset;
  }
};

// The array in buffer `Buffer`, which varies along `Along` and is broadcast along the rest.
template <int Buffer, class T, Dims Along>
struct Input {
  using Element = T;
  using Value = Register<T>;
  static constexpr bool kInMemory = true;
  static constexpr Dims kAlong = Along;

  template <int N, class Index>
  static JAXOPS_FN Pack<T, N> load(void* const* buffers, Index offset, Index rise = 0) {
    return Pack<T, N>::load(buffers[Buffer], offset, rise);
  }

  template <int N, class Index>
  static JAXOPS_FN Pack<T, N> stream(void* const* buffers, Index offset, Index rise) {
    return Pack<T, N>::stream(buffers[Buffer], offset, rise);
  }

  template <int N, class Index>
  static JAXOPS_FN void copy(void* shared, void* const* buffers, Index offset, Index rise) {
#ifdef JAXOPS_UNALIGNED
    *static_cast<typename Pack<T, N>::Words*>(shared) = load<N>(buffers, offset, rise).words;
#else
    void* const array = Pack<T, N>::raise(buffers[Buffer], offset, rise);
    hardware::copy_to_shared<Pack<T, N>::kBytes>(shared, Pack<T, N>::address(array, offset));
#endif
  }
};

// The coordinate along one dimension, which takes no memory.
template <class T, Dims Along>
struct Iota {
  using Value = T;
  static constexpr bool kInMemory = false;
  static constexpr Dims kAlong = Along;

  template <int N, class Index>
  static JAXOPS_FN Lanes<Value, N> load(void* const*, Index offset, Index rise = 0) {
    Lanes<Value, N> lanes;
#pragma unroll
    for (int i = 0; i < N; ++i) lanes[i] = T(offset + rise) | i;  // The pack is aligned.
    return lanes;
  }
};

// An array of T with an element for every point, from the program's values of type V.
template <int Buffer, class T, class V>
struct Output {
  using Element = T;
  using Value = V;
  static constexpr int kBuffer = Buffer;
  static constexpr bool kSummed = false;

  template <int N, class Index>
  static JAXOPS_FN void store(void* const* buffers, Index offset, const Lanes<V, N>& lanes,
                              Index rise = 0) {
    void* const array = Pack<T, N>::raise(buffers[Buffer], offset, rise);
    Pack<T, N>::store(array, offset, lanes);
  }
};

// How an array that varies along `Along` meets the lanes of a pack.
template <class Spec, Dims Along>
struct Access {
  static constexpr bool kUniform = (Along & Spec::kPackDims) == 0;
  static constexpr bool kContiguous = !kUniform && (Along & Spec::kPackDims) == Spec::kPackDims;
  static constexpr bool kGathered = !kUniform && !kContiguous;
};

// What a thread holds of each of its operands: `of<Operand>()[pack][lane]`.
template <class Operand, class Pack, int Packs>
struct Held {
  Pack pack[Packs];
};

template <class Operand, class Pack, int Packs>
JAXOPS_FN auto& packs_of(Held<Operand, Pack, Packs>& held) {
  return held.pack;
}

template <class... Helds>
struct Registers : Helds... {
  template <class Operand>
  JAXOPS_FN auto& of() {
    return packs_of<Operand>(*this);
  }
};

template <int Packs, int N, class... Outputs>
using Results = Registers<Held<Outputs, Lanes<typename Outputs::Value, N>, Packs>...>;

// Consecutive elements stay packed until they are used, which takes fewer registers.
template <class Spec, class In>
using Loaded = If<Access<Spec, In::kAlong>::kContiguous,
                  decltype(In::template load<Spec::kLanes>(nullptr, 0u)),
                  Lanes<typename In::Value, Spec::kLanes>>;

template <class Spec, class... Inputs>
using Arguments = Registers<Held<Inputs, Loaded<Spec, Inputs>, Spec::kPacks>...>;

template <class T>
JAXOPS_FN T pinned(T x) {
  if constexpr (kSame<T, f32>) hardware::pin(x);
  return x;
}

// Runs the program on the packs from `first` to before `end`. They share one test of fast, so that
// the compiler can interleave their work.
template <class Spec, class... Inputs, class... Packs, class... Outputs>
JAXOPS_FN void evaluate(int first, int end, Registers<Held<Inputs, Packs, Spec::kPacks>...>& inputs,
                        Results<Spec::kPacks, Spec::kLanes, Outputs...>& outputs) {
  constexpr int N = Spec::kLanes;
  FastPath fast;
#pragma unroll
  for (int i = first * N; i < end * N; ++i) {
    Spec::template body<Spec::kHasFastPath>(fast, inputs.template of<Inputs>()[i / N][i % N]...,
                                            outputs.template of<Outputs>()[i / N][i % N]...);
  }
  if (!Spec::kHasFastPath || __builtin_expect(fast.sure, true)) return;
  // Unpinned, the two forms would share work, whose results crowd the hasty form's registers.
#pragma unroll
  for (int i = first * N; i < end * N; ++i) {
    Spec::template body<false>(fast, pinned(inputs.template of<Inputs>()[i / N][i % N])...,
                               outputs.template of<Outputs>()[i / N][i % N]...);
  }
}

}  // namespace jaxops
