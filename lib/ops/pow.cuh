// pow. `analyse` takes the one logarithm that the value and both gradients share. Zeros and
// negative bases are handled by selects, so they are no slower than other data.
#pragma once

#include "ops/pow_magnitude.cuh"

namespace jaxops::pow {

template <class F>
struct Exponent {
  using Bits = Unsigned<kBits<F>>;
  static constexpr int kSignBit = kBits<F> - 1;

  F high, low;  // `low` is what rounding an integer to F left out.
  bool whole;   // As in C99, an infinity is whole and even.
  Bits odd;     // The sign bit, if it is odd.

  template <class Y>
  JAXOPS_FN explicit Exponent(Y y) : high(y), low(0), whole(true) {
    if constexpr (!kFloat<Y>) {
      odd = Bits(y) << kSignBit;
      if constexpr (sizeof(Y) >= sizeof(F)) {
        // Both parts are exact wherever the power of any base but 1 is in range.
        const Y last = y & 4095;
        low = F(y - last) - high + F(last);
      }
    } else if constexpr (kSame<F, f32>) {
      // The conversion saturates at -2**31, which is even, like every float beyond it.
      const i32 floor = __float2int_rd(-fabsf(high));
      whole = f32(floor) >= -fabsf(high);
      odd = whole ? Bits(floor) << kSignBit : 0;
    } else {
      whole = rint(high) == high;
      odd = Bits(whole && rint(high / 2) != high / 2) << kSignBit;
    }
  }

  // The same for the exponent less one.
  JAXOPS_FN Bits odd_when_lowered() const {
    return whole & is_finite(high) ? odd ^ Bits(1) << kSignBit : 0;
  }
};

// T is the type whose accuracy is asked for; `Constant` says that y is known while compiling, and
// `Positive` that x is likely to be above 0, so that the hasty form need provide for nothing else.
template <class T, bool Constant, bool Positive, bool Hasty>
struct Power {
  using F = Register<T>;
  using Bits = typename Exponent<F>::Bits;
  using Magnitude = If<kHalf<T>, HalfMagnitude<T, Hasty>,
                       If<kSame<T, f32>, SingleMagnitude<Hasty>, DoubleMagnitude>>;

  F x;
  Exponent<F> y;
  F base;  // |x|, but left negative where there is no real power, so that NaN follows by itself.
  Magnitude magnitude;

  template <class Y>
  JAXOPS_FN Power(F x, Y exponent)
      : x(x),
        y(exponent),
        base(y.whole | (x == -infinity<F>()) ? fabs(x) : x),
        magnitude(Hasty ? hasty_base() : base, y.high, y.low) {}

  // Zero is too common to be left to the careful form. It stands aside, and a select restores it.
  JAXOPS_FN F hasty_base() const {
    if (Positive) return x;
    const Bits dropped = bit_cast<Bits>(hardware::once(select<F>(y.whole, -0.0, 0.0)));
    return select<F>(x == 0, 1, bit_cast<F>(bit_cast<Bits>(x) & ~dropped));
  }

  // The cotangent times a derivative. Where that is masked it is 0, whatever the cotangent.
  JAXOPS_FN F chain(F g, F derivative, bool masked, Haste& haste) const {
    // The hasty derivatives are already 0 there.
    if (Hasty && !is_simple(y.high)) {
      haste.require(is_finite(g));
      return g * derivative;
    }
    return masked ? 0 : g * derivative;
  }

  JAXOPS_FN F signed_if(Bits odd, F result) const {
    return bit_cast<F>(bit_cast<Bits>(result) ^ (bit_cast<Bits>(x) & odd));
  }

  // Constant exponents for which products and a square root are within the bounds. The compiler
  // then drops the general method.
  static JAXOPS_FN bool is_simple(F k) {
    const bool root = k == F(-0.5) || k == F(0.5) || k == F(1.5);
    return Constant && (k == -1 || k == 0 || k == 1 || k == 2 || k == 3 || k == 4 || root);
  }

  // The hardware's root is within 2 ulp, which will do for a derivative or for x**1.5.
  using Rough = If<kSame<T, f64>, f64, bf16>;

  JAXOPS_FN F simple(F k) const {
    const F square = x * x, size = base + 0;  // The sum turns -0 into +0.
    if (k == -1) return 1 / x;
    if (k == F(-0.5)) return 1 / square_root<T>(size);
    if (k == F(0.5)) return square_root<T>(size);
    if (k == F(1.5)) return size * square_root<Rough>(size);
    return k == 0 ? 1 : k == 1 ? x : k == 2 ? square : square * (k == 3 ? x : square);
  }

  // 0**k.
  static JAXOPS_FN F of_zero(F k) {
    return hardware::once(select<F>(k < 0, infinity<F>(), k == 0));
  }

  JAXOPS_FN F value(Haste& haste) const {
    if (is_simple(y.high)) return simple(y.high);
    if constexpr (Hasty) {
      haste.require(magnitude.is_moderate());
      const F value = magnitude.moderate_value();
      return Positive ? value : signed_if(y.odd, select(x == 0, of_zero(y.high), value));
    }
    return signed_if(y.odd, select<F>((base == 1) | (y.high == 0), 1, magnitude.value()));
  }

  JAXOPS_FN F base_derivative(Haste& haste) const {
    const F k = y.high;
    if (is_simple(k) && k == F(1.5)) return k * square_root<Rough>(base + 0);
    if (is_simple(k) && is_simple(k - 1)) return k * simple(k - 1);
    if constexpr (Hasty) {
      const F lowered = quotient(magnitude.moderate_value(), hasty_base());  // NaN if it overflows.
      haste.require(magnitude.is_moderate() & (lowered >= 0x1p-126f));
      if (Positive) return k * lowered;
      const F at_zero = hardware::once(select<F>(k == 0, 0, k * of_zero(k - 1)));
      return signed_if(y.odd_when_lowered(), select(x == 0, at_zero, k * lowered));
    }
    // Here and below the factor is kept finite, so that a power of exactly 0 gives 0.
    constexpr F kFinite = kSame<F, f32> ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
    const F lowered = magnitude.lowered(fmax(fmin(k, kFinite), -kFinite));
    return signed_if(y.odd_when_lowered(), (base == 1) | (k == 1) ? k : lowered);
  }

  JAXOPS_FN F exponent_derivative(Haste& haste) const {
    const F log = magnitude.log();
    if constexpr (Hasty) {
      haste.require(magnitude.is_moderate());
      const F product = log * magnitude.moderate_value();
      if (Positive) return product;
      const F at_zero = hardware::once(select<F>(y.high < 0, -infinity<F>(), 0));
      return select(x < 0, not_a_number<F>(), select(x == 0, at_zero, product));
    }
    const F product = magnitude.times(fmin(log, F(1024)));
    return x < 0 ? not_a_number<F>() : (x == 1) | (y.high == 0) ? log : product;
  }
};

// float64 has no hasty form.
template <class T, bool Constant, bool Positive, bool Hasty, class Y>
JAXOPS_FN auto analyse(Register<T> x, Y y) {
  return Power<T, Constant, Positive, (Hasty && !kSame<T, f64>)>(x, y);
}

template <class F, class P>
JAXOPS_FN F base_gradient(F g, const P& power, Haste& haste) {
  return power.chain(g, power.base_derivative(haste), power.y.high == 0, haste);
}

template <class F, class P>
JAXOPS_FN F exponent_gradient(F g, const P& power, Haste& haste) {
  const bool masked = (power.x == 0) & (power.y.high >= 0);
  return power.chain(g, power.exponent_derivative(haste), masked, haste);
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
