// |x|**y at each accuracy. pow.cuh adds the signs and C99's special cases, so these need not be
// right for |x| = 1, nor where the exponent is 0. Each offers:
//   log()            ln|x|
//   value()          |x|**y
//   times(factor)    factor * |x|**y, for a factor the size of a logarithm
//   lowered(factor)  factor * |x|**(y - 1), for a finite factor the size of y
// The last two are right even where the power alone overflows or underflows. The logarithm is taken
// once, and no float32 path has a branch, so that no kind of data is slower than another.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::pow {

constexpr f32 kLn2 = 0x1.62e430p-1f;

// For 16-bit results, by the hardware's log2 and exp2.
template <class T>
struct HalfMagnitude {
  f32 y, log2;

  JAXOPS_FN HalfMagnitude(f32 base, f32 exponent, f32) : y(exponent) {
    if constexpr (kSame<T, bf16>) {
      log2 = hardware::log2(base);
    } else {
      // Near 1 the hardware's absolute error of 2**-22 is too much of the logarithm for float16.
      // There, three terms of the series for log2(1 + f) are good to 2**-17 of it.
      const f32 f = base - 1;
      const f32 series = f * fmaf(f, fmaf(f, 1 / (3 * kLn2), -1 / (2 * kLn2)), 1 / kLn2);
      log2 = fabsf(f) < 0x1p-5f ? series : hardware::log2_ftz(base);
    }
  }

  JAXOPS_FN f32 scaled(f32 factor, f32 exponent) const {
    if constexpr (kSame<T, f16>) return factor * hardware::exp2_ftz(exponent * log2);
    // bfloat16 has all of float32's range. A power's root stays in range where it does not.
    const f32 root = hardware::exp2_ftz(exponent * log2 * 0.5f);
    return factor * root * root;
  }

  JAXOPS_FN f32 log() const { return log2 * kLn2; }
  JAXOPS_FN f32 value() const { return times(1); }
  JAXOPS_FN f32 times(f32 factor) const { return scaled(factor, y); }
  JAXOPS_FN f32 lowered(f32 factor) const { return scaled(factor, y - 1); }
};

// For float32. The logarithm and its product with y are pairs of floats, since an error in the
// product is a relative error in the power, and the product reaches 128.
struct SingleMagnitude {
  f32 y, log2;
  f32 m, e;      // |x| = m * 2**e, with m in [sqrt(1/2), sqrt(2)).
  f32 p, n;      // |x|**y = p * 2**n, likewise.
  bool extreme;  // |x| is 0, inf or NaN.

  JAXOPS_FN SingleMagnitude(f32 base, f32 exponent, f32 exponent_low) : y(exponent) {
    const bool subnormal = base < 0x1p-126f;
    const f32 normal = base * (subnormal ? 0x1p24f : 1.0f);
    const i32 e_bits = (bit_cast<i32>(normal) - 0x3f3504f3 /* sqrt(1/2) */) & 0xff800000;
    m = bit_cast<f32>(bit_cast<u32>(normal) - u32(e_bits));
    e = fmaf(f32(e_bits), 0x1p-23f, subnormal ? -24.0f : 0.0f);

    // log2(m) = (2 / ln 2) atanh(q), where q = (m - 1) / (m + 1).
    const f32 f = m - 1, reciprocal = hardware::reciprocal_ftz(m + 1);
    const f32 q = f * reciprocal;
    const f32 q_low = fmaf(-q, f, fmaf(-2, q, f)) * reciprocal;
    constexpr f32 kHigh = 0x1.715476p+1f, kLow = 0x1.4ae0cp-25f;  // Their sum is 2 / ln 2.
    // The minimax fit of log2(m) / q - 2 / ln 2 in q * q, good to 2**-36 of the logarithm.
    const f32 s = q * q;
    f32 bend = fmaf(s, 0x1.5890b6p-2f, 0x1.a5d044p-2f);
    bend = fmaf(s, fmaf(s, fmaf(s, bend, 0x1.2776e0p-1f), 0x1.ec709ep-1f), kLow);

    const f32 high = fmaf(q, kHigh, e);
    f32 low = fmaf(q, kHigh, e - high);
    low = fmaf(q_low, fmaf(3, bend, kHigh), low);
    low = fmaf(q, bend, low);
    log2 = high + low;
    const f32 log2_low = low - (log2 - high);
    extreme = !(base + base > base);
    if (extreme) log2 = hardware::log2_ftz(base);

    constexpr f32 kRound = 0x1.8p23f;  // Adding it leaves no bits for a fraction.
    n = fmaf(y, log2, kRound) - kRound;
    f32 r = fmaf(y, log2_low, fmaf(y, log2, -n));
    if (exponent_low != 0) r = fmaf(exponent_low, log2, r);
    // The minimax fit of 2**r on [-1/2, 1/2], good to 2**-28.
    p = fmaf(r, fmaf(r, 0x1.416b82p-13f, 0x1.5f0838p-10f), 0x1.3b2de0p-7f);
    p = fmaf(r, fmaf(r, fmaf(r, p, 0x1.c6af7cp-5f), 0x1.ebfbdcp-3f), 0x1.62e430p-1f);
    // Where n is far out of range, r is noise. The fit has no root, so this leaves p positive and
    // finite, and n decides alone.
    p = fminf(fmaf(r, p, 1), 2);
  }

  JAXOPS_FN f32 log() const { return log2 * kLn2; }
  JAXOPS_FN f32 value() const { return times(1); }

  // In two steps, of which only the second can round into the subnormals.
  JAXOPS_FN f32 times(f32 factor) const {
    const f32 last = copysignf(32, n);
    return factor * p * hardware::exp2_ftz(n - last) * hardware::exp2_ftz(last);
  }

  JAXOPS_FN f32 lowered(f32 factor) const {
    // One Newton step makes p / m exact where it can be: the derivative of k**2 is 2 * k.
    const f32 reciprocal = hardware::reciprocal_ftz(m), estimate = p * reciprocal;
    const f32 quotient = fmaf(fmaf(-estimate, m, p), reciprocal, estimate);
    const f32 k = extreme ? (y - 1) * log2 : n - e;
    const f32 first = fminf(fmaxf(k, -64), 64);
    return factor * hardware::exp2_ftz(first) * quotient * hardware::exp2_ftz(k - first);
  }
};

// For float64, by CUDA's own pow.
struct DoubleMagnitude {
  f64 base, y, power;

  JAXOPS_FN DoubleMagnitude(f64 base, f64 exponent, f64 exponent_low)
      : base(base), y(exponent), power(::pow(base, exponent)) {
    if (exponent_low != 0 && is_normal(power)) power = fma(exponent_low * log(), power, power);
  }

  static JAXOPS_FN bool is_normal(f64 x) { return x >= 0x1p-1022 && is_finite(x); }

  // exp's error here is below 2e-13, within the derivatives' bound.
  JAXOPS_FN f64 by_root(f64 factor, f64 exponent) const {
    const f64 root = exp(exponent * log() / 2);
    return factor * root * root;
  }

  JAXOPS_FN f64 log() const { return ::log(base); }
  JAXOPS_FN f64 value() const { return power; }

  JAXOPS_FN f64 times(f64 factor) const {
    return is_normal(power) ? factor * power : by_root(factor, y);
  }

  JAXOPS_FN f64 lowered(f64 factor) const {
    if (is_normal(power)) {
      const f64 quotient = power / base;
      if (is_normal(quotient)) return factor * quotient;
    }
    return by_root(factor, y - 1);
  }
};

// For an exponent known while compiling: where products and a square root stay within 2 ulp they
// replace the general method, and the compiler drops whichever is not used.
template <class T, class General>
struct ConstantMagnitude : General {
  using F = Register<T>;
  F base;

  JAXOPS_FN ConstantMagnitude(F base, F exponent, F exponent_low)
      : General(base, exponent, exponent_low), base(base) {}

  static JAXOPS_FN bool is_simple(F y) {
    const bool half = y == F(-0.5) || y == F(0.5) || y == F(1.5);
    return y == -1 || y == 0 || y == 1 || y == 2 || y == 3 || y == 4 || (half && !kHalf<T>);
  }

  JAXOPS_FN F simple(F y) const {
    const F square = base * base;
    if (y == -1) return divide<T>(F(1), base);
    if (y == F(-0.5)) return 1 / sqrt(base);
    if (y == F(0.5)) return sqrt(base);
    if (y == F(1.5)) return base * sqrt(base);
    return y == 0 ? 1 : y == 1 ? base : y == 2 ? square : square * (y == 3 ? base : square);
  }

  JAXOPS_FN F value() const { return is_simple(this->y) ? simple(this->y) : General::value(); }

  JAXOPS_FN F lowered(F factor) const {
    const bool both = is_simple(this->y) && is_simple(this->y - 1);
    return both ? factor * simple(this->y - 1) : General::lowered(factor);
  }
};

}  // namespace jaxops::pow
