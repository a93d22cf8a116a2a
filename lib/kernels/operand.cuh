// How a kernel's arrays lie in its index space, and the arithmetic that finds their elements.
//
// Python describes each kernel by a `Spec` (see jaxops/cuda/source.py) with these members:
//   Index             u32, or u64 from 2**31 elements on
//   kRank             the dimensions of the index space
//   kLanes, kPacks    a thread works on kPacks packs of kLanes consecutive elements at a time
//   kPackDims         the dimensions whose coordinate can change within a pack
//   Inputs, Outputs   Lists of the operands below
//   kSharedDims       an array that varies along these alone is the same in all of a thread's packs
//   body<Hasty>(...)  the scalar program: a Haste, inputs by value, then outputs by reference
//   kHasty            whether the program has a hasty form
#pragma once

#include "kernels/math.cuh"
#include "kernels/pack.cuh"

namespace jaxops {

constexpr int kThreads = 256;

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
      high = __umulhi(n, u32(multiplier));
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
template <class Index, int Rank>
struct Box {
  using Point = Lanes<Index, Rank>;
  static constexpr Dims kAll = kFirstDims<Rank>;

  Divisor<Index> extent[Rank];

  template <Dims Among = kAll>
  JAXOPS_FN Index size() const {
    Index size = 1;
#pragma unroll
    for (int d = 0; d < Rank; ++d) {
      if (has(Among, d)) size *= extent[d];
    }
    return size;
  }

  // The n-th point. An n beyond the box overflows the outermost coordinate.
  template <Dims Among = kAll>
  JAXOPS_FN Point point(Index n) const {
    Point point = {};
#pragma unroll
    for (int d = Rank - 1; d >= 0; --d) {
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
    for (int d = 0; d < Rank; ++d) {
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
  static JAXOPS_FN Lanes<Value, N> load(void* const* buffers, Index offset) {
    return Pack<T, N>::load(buffers[Buffer], offset);
  }

  template <int N, class Index>
  static JAXOPS_FN void copy(void* shared, void* const* buffers, Index offset) {
    hardware::copy_to_shared<Pack<T, N>::kBytes>(shared,
                                                 Pack<T, N>::address(buffers[Buffer], offset));
  }
};

// The coordinate along one dimension: an iota that takes no memory.
template <class T, Dims Along>
struct Position {
  using Value = T;
  static constexpr bool kInMemory = false;
  static constexpr Dims kAlong = Along;

  template <int N, class Index>
  static JAXOPS_FN Lanes<Value, N> load(void* const*, Index offset) {
    Lanes<Value, N> lanes;
#pragma unroll
    for (int i = 0; i < N; ++i) lanes[i] = T(offset) + i;
    return lanes;
  }
};

// An array of T with an element for every point, from the program's values of type V.
template <int Buffer, class T, class V>
struct Output {
  using Value = V;
  static constexpr bool kSummed = false;

  template <int N, class Index>
  static JAXOPS_FN void store(void* const* buffers, Index offset, const Lanes<V, N>& lanes) {
    Pack<T, N>::store(buffers[Buffer], offset, lanes);
  }
};

// How an array that varies along `Along` meets the lanes of a pack.
template <class Spec, Dims Along>
struct Access {
  static constexpr bool kUniform = (Along & Spec::kPackDims) == 0;
  static constexpr bool kContiguous = !kUniform && (Along & Spec::kPackDims) == Spec::kPackDims;
  static constexpr bool kGathered = !kUniform && !kContiguous;
  static constexpr bool kShared = (Along & ~Spec::kSharedDims) == 0;
};

// A thread's values of some operands: `of<Operand>()[pack][lane]`.
template <class Operand, int Packs, int N>
struct Held {
  Lanes<typename Operand::Value, N> pack[Packs];
};

template <int Packs, int N, class... Operands>
struct Registers : Held<Operands, Packs, N>... {
  template <class Operand>
  JAXOPS_FN auto& of() {
    return static_cast<Held<Operand, Packs, N>&>(*this).pack;
  }
};

template <class T>
JAXOPS_FN T pinned(T x) {
  if constexpr (kSame<T, f32>) hardware::pin(x);
  return x;
}

// Runs the program on pack p.
template <class Spec, int Packs, int N, class... Inputs, class... Outputs>
JAXOPS_FN void evaluate(int p, Registers<Packs, N, Inputs...>& inputs,
                        Registers<1, N, Outputs...>& outputs) {
  Haste haste;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    Spec::template body<Spec::kHasty>(haste, inputs.template of<Inputs>()[p][i]...,
                                      outputs.template of<Outputs>()[0][i]...);
  }
  if (!Spec::kHasty || __builtin_expect(haste.sure, true)) return;
  // Unpinned, the two forms would share work, whose results crowd the hasty form's registers.
#pragma unroll
  for (int i = 0; i < N; ++i) {
    Spec::template body<false>(haste, pinned(inputs.template of<Inputs>()[p][i])...,
                               outputs.template of<Outputs>()[0][i]...);
  }
}

}  // namespace jaxops
