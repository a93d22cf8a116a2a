// How a kernel's arrays lie in its index space, and the arithmetic that finds their elements.
//
// Python describes each kernel by a `Spec` (see jaxops/cuda/source.py) with these members:
//   Index             u32, or u64 from 2**31 elements on
//   kRank             the dimensions of the index space
//   kFixed            whether the geometry is known while compiling, and not an argument
//   kThreads          the threads of a block
//   kWidth, kVectors  a thread works on kVectors vectors of kWidth consecutive elements at a time
//   kVectorDims       the dimensions whose coordinate can change within a vector
//   Inputs, Outputs   Lists of the operands below
//   body<Fast>(...)   the scalar program: a FastPath, inputs by value, then outputs by reference
//   kHasFastPath      whether the program has a fast path
#pragma once

#include "kernels/math.cuh"
#include "kernels/vector.cuh"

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
  using Point = Array<Index, kRank>;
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
  static constexpr int kBuffer = Buffer;
  static constexpr bool kInMemory = true;
  static constexpr Dims kAlong = Along;

  template <int N, class Index>
  static JAXOPS_FN Vector<T, N> load(void* const* buffers, Index offset, Index rise = 0) {
    return Vector<T, N>::load(buffers[Buffer], offset, rise);
  }

  template <int N, class Index>
  static JAXOPS_FN Vector<T, N> stream(void* const* buffers, Index offset, Index rise) {
    return Vector<T, N>::stream(buffers[Buffer], offset, rise);
  }

  template <int N, class Index>
  static JAXOPS_FN void copy(void* shared, void* const* buffers, Index offset, Index rise) {
#ifdef JAXOPS_UNALIGNED
    *static_cast<typename Vector<T, N>::Words*>(shared) = load<N>(buffers, offset, rise).words;
#else
    void* const array = Vector<T, N>::raise(buffers[Buffer], offset, rise);
    hardware::copy_to_shared<Vector<T, N>::kBytes>(shared, Vector<T, N>::address(array, offset));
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
  static JAXOPS_FN Array<Value, N> load(void* const*, Index offset, Index rise = 0) {
    Array<Value, N> elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = T(offset + rise) | i;  // The vector is aligned.
    return elements;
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
  static JAXOPS_FN void store(void* const* buffers, Index offset, const Array<V, N>& elements,
                              Index rise = 0) {
    void* const array = Vector<T, N>::raise(buffers[Buffer], offset, rise);
    Vector<T, N>::store(array, offset, elements);
  }
};

// How an array that varies along `Along` meets the elements of a vector.
template <class Spec, Dims Along>
struct Access {
  static constexpr bool kUniform = (Along & Spec::kVectorDims) == 0;
  static constexpr bool kContiguous = !kUniform && (Along & Spec::kVectorDims) == Spec::kVectorDims;
  static constexpr bool kGathered = !kUniform && !kContiguous;
};

// What a thread holds of each of its operands: `of<Operand>()[vector][element]`.
template <class Operand, class Vector, int Vectors>
struct Held {
  Vector vector[Vectors];
};

template <class Operand, class Vector, int Vectors>
JAXOPS_FN auto& vectors_of(Held<Operand, Vector, Vectors>& held) {
  return held.vector;
}

template <class... Helds>
struct Registers : Helds... {
  template <class Operand>
  JAXOPS_FN auto& of() {
    return vectors_of<Operand>(*this);
  }
};

template <int Vectors, int N, class... Outputs>
using Results = Registers<Held<Outputs, Array<typename Outputs::Value, N>, Vectors>...>;

// Consecutive elements stay as they were loaded until they are used, which takes fewer registers.
template <class Spec, class In>
using Loaded = If<Access<Spec, In::kAlong>::kContiguous,
                  decltype(In::template load<Spec::kWidth>(nullptr, 0u)),
                  Array<typename In::Value, Spec::kWidth>>;

template <class Spec, class... Inputs>
using Arguments = Registers<Held<Inputs, Loaded<Spec, Inputs>, Spec::kVectors>...>;

template <class T>
JAXOPS_FN T pinned(T x) {
  if constexpr (kSame<T, f32>) hardware::pin(x);
  return x;
}

// Runs the program on the vectors from `first` to before `end`. They share one test of the fast
// path, so that the compiler can interleave their work.
template <class Spec, class... Inputs, class... Vectors, class... Outputs>
JAXOPS_FN void evaluate(int first, int end,
                        Registers<Held<Inputs, Vectors, Spec::kVectors>...>& inputs,
                        Results<Spec::kVectors, Spec::kWidth, Outputs...>& outputs) {
  constexpr int N = Spec::kWidth;
  FastPath fast;
#pragma unroll
  for (int i = first * N; i < end * N; ++i) {
    Spec::template body<Spec::kHasFastPath>(fast, inputs.template of<Inputs>()[i / N][i % N]...,
                                            outputs.template of<Outputs>()[i / N][i % N]...);
  }
  if (!Spec::kHasFastPath || __builtin_expect(fast.sure, true)) return;
  // Unpinned, the two forms would share work, whose results crowd the fast path's registers.
#pragma unroll
  for (int i = first * N; i < end * N; ++i) {
    Spec::template body<false>(fast, pinned(inputs.template of<Inputs>()[i / N][i % N])...,
                               outputs.template of<Outputs>()[i / N][i % N]...);
  }
}

}  // namespace jaxops
