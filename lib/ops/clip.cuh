// clip between two bounds. With one bound it is a maximum or a minimum, and uses their functions.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::clip {

// The mask: which operand gets the cotangent.
enum Receiver : u32 { kNobody, kX, kMin, kMax };

template <class T>
JAXOPS_FN T value(T x, T min, T max) {
  return minimum(maximum(x, min), max);
}

template <bool PassAtBounds, class T>
JAXOPS_FN u32 mask(T x, T min, T max) {
  // A NaN in any operand fails each of these tests.
  const T raised = maximum(x, min);
  const bool inside = PassAtBounds ? min <= x && x <= max : min < x && x < max;
  return inside ? kX : raised >= max ? kMax : raised < max ? kMin : kNobody;
}

template <u32 Operand, class F>
JAXOPS_FN F gradient(F g, u32 mask) {
  return mask == Operand ? g : F(0);
}

}  // namespace jaxops::clip
