// pow. `analyse` takes the one logarithm that the value and both gradients share. Zeros and
// negative bases are handled by selects, so they are no slower than other data.
#pragma once

#include "ops/pow_fast.cuh"

namespace jaxops::pow {

template <class F>
struct Exponent {
  using Bits = Unsigned<kBits<F>>;
  static constexpr int kSignBit = kBits<F> - 1;

  F high, low;  // `low` is what rounding an integer to F left out.
  // Each is the sign bit if the exponent is so, and otherwise 0. As in C99, an infinity is even.
  Bits whole, odd, even;

  template <class Y>
  JAXOPS_FN explicit Exponent(Y y) : high(y), low(0) {
    bool is_whole = true;
    Bits last_bit;
    if constexpr (!kFloat<Y>) {
      last_bit = y;
      if constexpr (sizeof(Y) >= sizeof(F)) {
        // Both parts are exact wherever the power of any base but 1 is in range.
        const Y last = y & 4095;
        low = F(y - last) - high + F(last);
      }
    } else if constexpr (kSame<F, f32>) {
      // The conversion saturates at -2**31, which is even, like every float beyond it.
      const i32 floor = __float2int_rd(-fabsf(high));
      is_whole = f32(floor) >= -fabsf(high);
      last_bit = floor;
    } else {
      is_whole = rint(high) == high;
      last_bit = rint(high / 2) != high / 2;
    }
    whole = bit_cast<Bits>(hardware::once(select<F>(is_whole, -0.0, 0.0)));
    odd = select<Bits>(is_whole, last_bit << kSignBit, 0);
    even = whole ^ odd;
  }
};

// T is the type whose accuracy is asked for, and Base one that holds x exactly. `Constant` says
// that y is known while compiling, and `Positive` that x is likely to be above 0, so that the fast
// path need provide for nothing else.
template <class T, class Base, bool Constant, bool Positive, bool Fast>
struct Power {
  using F = Register<T>;
  using Bits = typename Exponent<F>::Bits;
  static constexpr bool kShort = kSame<Base, bf16>;
  using Quick = If<kHalf<T>, FastHalf<T, !Positive>, FastSingle<kShort, !Positive>>;
  using Wide = If<kSame<T, f32>, SingleMagnitude<kShort>, DoubleMagnitude>;
  using Magnitude = If<Fast, Quick, If<kHalf<T>, HalfMagnitude<T>, Wide>>;

  F x;
  Exponent<F> y;
  F base;  // |x|, but left negative where there is no real power, so that NaN follows by itself.
  Magnitude magnitude;

  template <class Y>
  JAXOPS_FN Power(F x, Y exponent)
      : x(x),
        y(exponent),
        base(base_of_x()),
        magnitude(Fast && Positive ? x : base, y.high, y.low) {}

  JAXOPS_FN F base_of_x() const {
    const F size = signed_if(y.whole, x);
    if (Fast && !is_simple(y.high)) return size;  // No infinity is moderate.
    return select<F>(x == -infinity<F>(), infinity<F>(), size);
  }

  // The cotangent times a derivative. Where that is masked it is 0, whatever the cotangent.
  JAXOPS_FN F chain(F g, F derivative, bool masked, FastPath& fast) const {
    if constexpr (Fast) {
      if (Magnitude::kMasks && !is_simple(y.high)) {
        fast.require(is_finite(g));
        return g * derivative;
      }
    }
    return select<F>(masked, 0, g * derivative);
  }

  // The result, times the sign of x if the exponent is of that `kind`.
  JAXOPS_FN F signed_if(Bits kind, F result) const {
    return bit_cast<F>(bit_cast<Bits>(result) ^ (bit_cast<Bits>(x) & kind));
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

  JAXOPS_FN F value(FastPath& fast) const {
    if (is_simple(y.high)) return simple(y.high);
    if constexpr (Fast) {
      return signed_if(Positive ? 0 : y.odd, magnitude.value(fast));
    } else {
      return signed_if(y.odd, select<F>((base == 1) | (y.high == 0), 1, magnitude.value()));
    }
  }

  JAXOPS_FN F base_derivative(FastPath& fast) const {
    const F k = y.high;
    if (is_simple(k) && k == F(1.5)) return k * square_root<Rough>(base + 0);
    if (is_simple(k) && is_simple(k - 1)) return k * simple(k - 1);
    if constexpr (Fast) {
      return signed_if(Positive ? 0 : y.even, k * magnitude.lowered(fast));
    } else {
      // Here and below the factor is kept finite, so that a power of exactly 0 gives 0.
      constexpr F kFinite = kSame<F, f32> ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
      const F lowered = magnitude.lowered(fmax(fmin(k, kFinite), -kFinite));
      return signed_if(is_finite(k) ? y.even : 0, (base == 1) | (k == 1) ? k : lowered);
    }
  }

  JAXOPS_FN F exponent_derivative(FastPath& fast) const {
    if constexpr (Fast) {
      return select(!Positive & (x < 0), not_a_number<F>(), magnitude.times_log(fast));
    } else {
      const F log = magnitude.log(), product = magnitude.times(fmin(log, F(1024)));
      return x < 0 ? not_a_number<F>() : (x == 1) | (y.high == 0) ? log : product;
    }
  }
};

// float64 has no fast path.
template <class T, class Base, bool Constant, bool Positive, bool Fast, class Y>
JAXOPS_FN auto analyse(Register<T> x, Y y) {
  return Power<T, Base, Constant, Positive, (Fast && !kSame<T, f64>)>(x, y);
}

template <class F, class P>
JAXOPS_FN F base_gradient(F g, const P& power, FastPath& fast) {
  return power.chain(g, power.base_derivative(fast), power.y.high == 0, fast);
}

template <class F, class P>
JAXOPS_FN F exponent_gradient(F g, const P& power, FastPath& fast) {
  const bool masked = (power.base == 0) & (power.y.high >= 0);
  return power.chain(g, power.exponent_derivative(fast), masked, fast);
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
