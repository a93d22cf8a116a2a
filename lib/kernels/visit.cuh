// One step of a pass along a row. A sink is whatever takes a term for each element: a running
// reduction, an output, or the sums of the columns.
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

template <class Sink, int N>
struct Terms {
  Sink& sink;
  Array<typename Sink::Value, N> elements;
};

template <int N, class Sink>
JAXOPS_FN Terms<Sink, N> terms_for(Sink& sink) {
  return {sink};
}

// Runs a pass's body on N elements, and hands the terms to their sinks. There is no barrier in it,
// so a thread may run it again with care, alone.
template <class Spec, int N, class... Values>
struct Visit {
  template <class Body, class... Each>
  static JAXOPS_FN void run(int p, u32 column, Body& body, const Values&... values, Each... terms) {
    FastPath fast;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      body.template at<Spec::kHasFastPath>(fast, values[i]..., terms.elements[i]...);
    }
    if (Spec::kHasFastPath && !__builtin_expect(fast.sure, true)) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        body.template at<false>(fast, pinned(values[i])..., terms.elements[i]...);
      }
    }
    (terms.sink.take(p, column, terms.elements), ...);
  }
};

}  // namespace jaxops
