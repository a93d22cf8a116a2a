// add. Its gradients are the cotangent itself, so they need no function.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::add {

template <class T>
JAXOPS_FN T value(T x, T y) {
  return plus(x, y);
}

}  // namespace jaxops::add
