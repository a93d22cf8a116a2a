// The ways to combine many values into one. Each has `none`, which combining leaves unchanged.
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

// A term of a sum that has yet to be multiplied out, so that adding it is one instruction.
template <class F>
struct Product {
  F a, b;
};

struct Plus {
  // Adding to -0 changes nothing, so the compiler can leave that addition out.
  template <class V>
  static JAXOPS_FN V none() {
    return kFloat<V> ? V(-0.0) : V(0);
  }

  // What a result starts from: JAX's sum of negative zeros is +0.
  template <class V>
  static JAXOPS_FN V start() {
    return 0;
  }

  template <class V>
  static JAXOPS_FN V of(V a, V b) {
    return plus(a, b);
  }

  template <class F>
  static JAXOPS_FN F of(F total, Product<F> term) {
    return fma(term.a, term.b, total);
  }
};

struct Times {
  template <class V>
  static JAXOPS_FN V none() {
    return 1;
  }

  template <class V>
  static JAXOPS_FN V start() {
    return 1;
  }

  template <class V>
  static JAXOPS_FN V of(V a, V b) {
    return times(a, b);
  }
};

template <bool Largest>
struct Extreme {
  template <class V>
  static JAXOPS_FN V none() {
    if constexpr (kFloat<V>) {
      return Largest ? -infinity<V>() : infinity<V>();
    } else {
      return Largest ? kLowest<V> : kLargest<V>;
    }
  }

  template <class V>
  static JAXOPS_FN V start() {
    return none<V>();
  }

  template <class V>
  static JAXOPS_FN V of(V a, V b) {
    return Largest ? maximum(a, b) : minimum(a, b);
  }
};

// An array of T that reduces the program's values of type V, with R, over the dimensions outside
// `Along`. Whatever R is, the kernels call it a sum.
template <class T, class V, Dims Along, class R>
struct SumArray {
  using Value = V;
  using Reducer = R;
  static constexpr Dims kAlong = Along;

  void* array;
  V* parts;  // One after another, each laid out as the array is.

  template <class Index>
  JAXOPS_FN void store(Index offset, V total) const {
    Vector<T, 1>::store(array, offset, Array<V, 1>{total});
  }
};

template <int Buffer, int Scratch, class T, class V, Dims Along, class R>
struct Sum {
  using Value = V;
  using Reducer = R;
  static constexpr bool kSummed = true;
  static constexpr Dims kAlong = Along;

  static JAXOPS_FN SumArray<T, V, Along, R> in(void* const* buffers) {
    return {buffers[Buffer], static_cast<V*>(buffers[Scratch])};
  }
};

// How many elements of each sum a block of the second launch takes at a time: a power of two.
template <class Sums>
struct Columns;

template <class... Sums>
struct Columns<List<Sums...>> {
  u64 digits[sizeof...(Sums) / 16 + 1];

  JAXOPS_FN u32 bits(int sum) const { return digits[sum / 16] >> sum % 16 * 4 & 15; }
};

// Calls `work`. With many sums, a copy of it for each would take minutes to compile.
template <class Work>
__device__ __attribute__((noinline)) void out_of_line(Work work) {
  work();
}

template <int Sums, class Work>
JAXOPS_FN void for_one_of(Work work) {
  if constexpr (Sums > 8) {
    out_of_line(work);
  } else {
    work();
  }
}

}  // namespace jaxops
