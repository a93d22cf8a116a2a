// Scalar arithmetic with XLA's rules, where C++'s differ or are missing.
#pragma once

#include "kernels/types.cuh"

namespace jaxops {

template <class T>
using Arithmetic = If<kFloat<T>, T, Wrapping<T>>;

template <class T>
JAXOPS_FN T plus(T a, T b) {
  return T(Arithmetic<T>(a) + Arithmetic<T>(b));
}

template <class T>
JAXOPS_FN T minus(T a, T b) {
  return T(Arithmetic<T>(a) - Arithmetic<T>(b));
}

template <class T>
JAXOPS_FN T times(T a, T b) {
  return T(Arithmetic<T>(a) * Arithmetic<T>(b));
}

template <class T>
JAXOPS_FN T negate(T a) {
  return T(-Arithmetic<T>(a));
}

template <class T>
JAXOPS_FN T magnitude(T a) {
  if constexpr (kFloat<T>) {
    return fabs(a);
  } else {
    return a > 0 ? a : negate(a);
  }
}

// Zeros and NaN are their own signs.
template <class T>
JAXOPS_FN T sign(T a) {
  return a > 0 ? T(1) : a < T(0) ? T(-1) : a;
}

template <class T>
JAXOPS_FN T maximum(T a, T b) {
  if constexpr (kFloat<T>) {
    return hardware::maximum(a, b);
  } else {
    return a > b ? a : b;
  }
}

template <class T>
JAXOPS_FN T minimum(T a, T b) {
  if constexpr (kFloat<T>) {
    return hardware::minimum(a, b);
  } else {
    return a < b ? a : b;
  }
}

template <class F>
JAXOPS_FN bool is_finite(F x) {
  return fabs(x) < infinity<F>();
}

// The functions below take the type T whose accuracy is asked for. For a 16-bit T they use the
// hardware's approximations, whose errors are a thousandth of its ulp.

template <class T, class F>
JAXOPS_FN F divide(F a, F b) {
  if constexpr (kHalf<T>) {
    return hardware::divide(a, b);
  } else {
    return a / b;
  }
}

template <class T, class F>
JAXOPS_FN F square_root(F x) {
  if constexpr (kHalf<T>) {
    return hardware::sqrt(x);
  } else {
    return sqrt(x);
  }
}

template <class T, class F>
JAXOPS_FN F logistic(F x) {
  const F e = exp(-fabs(x));  // At most 1, so the far left tail is not lost to overflow.
  return divide<T>(x < 0 ? e : F(1), 1 + e);
}

}  // namespace jaxops
