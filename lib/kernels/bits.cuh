// Functions of how a number is represented.
#pragma once

#include "kernels/math.cuh"

namespace jaxops {

template <class T>
JAXOPS_FN T population_count(T a) {
  return __popcll(Unsigned<kBits<T>>(a));
}

template <class T>
JAXOPS_FN T leading_zeros(T a) {
  return __clzll(Unsigned<kBits<T>>(a)) - (64 - kBits<T>);
}

// What orders -NaN, -inf, ..., -0, 0, ..., inf and NaN.
template <class T>
JAXOPS_FN auto total_order(T a) {
  if constexpr (kFloat<T>) {
    using Bits = Unsigned<kBits<T>>;
    const Bits bits = bit_cast<Bits>(a), sign = Bits(1) << (kBits<T> - 1);
    return bits & sign ? ~bits : bits | sign;
  } else {
    return a;
  }
}

// The upper half of the whole product.
template <class T>
JAXOPS_FN T high_product(T a, T b) {
  if constexpr (kBits<T> < 64) {
    return T(u64(a) * u64(b) >> kBits<T>);
  } else {
    return T(__umul64hi(a, b) - (a < T(0) ? u64(b) : 0) - (b < T(0) ? u64(a) : 0));
  }
}

// The value of type T that follows `from` on the way to `to`.
template <class T, class F>
JAXOPS_FN F next_after(F from, F to) {
  if (from != from || to != to || from == to) return from == to ? to : from + to;
  if (from == 0) return copysign(decode<T>(1), to);
  return decode<T>(encode<T>(from) + ((from < to) == (from > 0) ? 1 : -1));
}

// Rounds a T to nearest even with so many bits of mantissa. Outside the range of so many bits of
// exponent it becomes 0 or infinity, and never subnormal.
template <class T, int Exponent, int Mantissa, class F>
JAXOPS_FN F reduce_precision(F x) {
  constexpr int kOwnExponent = kSame<T, f16> ? 5 : kSame<T, f64> ? 11 : 8;
  constexpr int kOwnMantissa = kBits<T> - 1 - kOwnExponent;
  u64 bits = encode<T>(x);
  if constexpr (Mantissa < kOwnMantissa) {
    constexpr u64 kLast = 1ull << (kOwnMantissa - Mantissa);
    bits = (bits + kLast / 2 - 1 + bool(bits & kLast)) & -kLast;
  }
  F result = decode<T>(bits);
  if constexpr (Exponent < kOwnExponent) {
    constexpr int kOwnBias = (1 << (kOwnExponent - 1)) - 1, kBias = (1 << (Exponent - 1)) - 1;
    const int power = int(bits >> kOwnMantissa & ((1 << kOwnExponent) - 1)) - kOwnBias;
    if (power > kBias || power <= -kBias) result = copysign(power > kBias ? infinity<F>() : 0, x);
  }
  return x == x ? result : x;
}

}  // namespace jaxops
