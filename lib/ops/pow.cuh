// pow. `analyse` does the work that the value and both gradients share.
#pragma once

#include "ops/pow_magnitude.cuh"

namespace jaxops::pow {

template <class F>
struct Exponent {
  F high, low;  // `low` is what rounding an integer to F left out.
  bool whole;   // As in C99, an infinity is whole and even.
  bool odd;

  template <class Y>
  JAXOPS_FN explicit Exponent(Y y) : high(y), low(0), whole(true) {
    if constexpr (!kFloat<Y>) {
      odd = y & 1;
      if constexpr (sizeof(Y) >= sizeof(F)) {
        // Both parts are exact wherever the power of any base but 1 is in range.
        const Y last = y & 4095;
        low = F(y - last) - high + F(last);
      }
    } else if constexpr (kSame<F, f32>) {
      // The conversion saturates at -2**31, which is even, like every float beyond it.
      const i32 floor = __float2int_rd(-fabsf(high));
      whole = f32(floor) >= -fabsf(high);
      odd = whole && floor & 1;
    } else {
      whole = rint(high) == high;
      odd = whole && rint(high / 2) != high / 2;
    }
  }
};

template <class F, class Magnitude>
struct Power {
  F x;
  Exponent<F> y;
  Magnitude magnitude;

  JAXOPS_FN bool unit_base() const { return fabs(x) == 1; }

  // Gives a result its sign, or makes it NaN where a negative base has no real power.
  JAXOPS_FN F of_base(F result, bool odd) const {
    using Bits = Unsigned<kBits<F>>;
    const Bits sign = bit_cast<Bits>(x) & Bits(odd) << (kBits<F> - 1);
    const bool complex = !y.whole && x < 0 && x > -infinity<F>();
    return complex ? not_a_number<F>() : bit_cast<F>(bit_cast<Bits>(result) ^ sign);
  }
};

// T is the type whose accuracy is asked for; `Constant` says that y is known while compiling.
template <class T, bool Constant, class F, class Y>
JAXOPS_FN auto analyse(F x, Y y) {
  using General =
      If<kHalf<T>, HalfMagnitude<T>, If<kSame<T, f32>, SingleMagnitude, DoubleMagnitude>>;
  using Magnitude = If<Constant, ConstantMagnitude<T, General>, General>;
  const Exponent<F> exponent(y);
  return Power<F, Magnitude>{x, exponent, Magnitude(fabs(x), exponent.high, exponent.low)};
}

template <class F, class M>
JAXOPS_FN F value(const Power<F, M>& power) {
  const F magnitude = power.magnitude.value();
  return power.of_base(power.unit_base() || power.y.high == 0 ? 1 : magnitude, power.y.odd);
}

template <class F, class M>
JAXOPS_FN F base_gradient(F g, const Power<F, M>& power) {
  const F y = power.y.high;
  // Here and below the factor is kept finite, so that a power of exactly 0 gives 0.
  constexpr F kFinite = kSame<F, f32> ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
  const F lowered = power.magnitude.lowered(fmax(fmin(y, kFinite), -kFinite));
  const bool lowered_odd = power.y.whole && !power.y.odd && is_finite(y);
  const F derivative = power.of_base(power.unit_base() || y == 1 ? y : lowered, lowered_odd);
  return y == 0 ? 0 : g * derivative;
}

template <class F, class M>
JAXOPS_FN F exponent_gradient(F g, const Power<F, M>& power) {
  const F x = power.x, y = power.y.high, log = power.magnitude.log();
  const F product = power.magnitude.times(fmin(log, F(1024)));
  const F derivative = x < 0 ? not_a_number<F>() : x == 1 || y == 0 ? log : product;
  return x == 0 && y >= 0 ? 0 : g * derivative;
}

template <class T, class Y>
JAXOPS_FN T integer_value(T x, Y y) {
  if (y < Y(0)) return x == 1 || (kSigned<T> && x == T(-1)) ? (y & 1 ? x : T(1)) : T(0);
  Wrapping<T> result = 1, square = x;
  for (Wrapping<Y> bits = y; bits; bits >>= 1, square *= square) {
    if (bits & 1) result *= square;
  }
  return T(result);
}

}  // namespace jaxops::pow
