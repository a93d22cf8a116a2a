// |x|**y at each accuracy. pow.cuh adds the signs and C99's special cases, so these need not be
// right for |x| = 1, nor where the exponent is 0. A negative base gives NaN. Each offers:
//   log()            ln|x|
//   value()          |x|**y
//   times(factor)    factor * |x|**y, for a factor the size of a logarithm
//   lowered(factor)  factor * |x|**(y - 1), for a finite factor the size of y
// The last two are right even where the power alone overflows or underflows. A hasty one has only:
//   log()             as above
//   is_moderate()     whether the base is normal, and the power far from both ends of the range
//   moderate_value()  |x|**y, if so
#pragma once

#include "kernels/math.cuh"

namespace jaxops::pow {

constexpr f32 kModerate =
    100;  // Within 2**-100 to 2**100, what rounding a power leaves out is normal too.

// For 16-bit results, by the hardware's log2 and exp2.
template <class T, bool Hasty>
struct HalfMagnitude {
  f32 y, log2;

  JAXOPS_FN HalfMagnitude(f32 base, f32 exponent, f32) : y(exponent) {
    log2 = kSame<T, bf16> && !Hasty ? hardware::log2(base) : hardware::log2_ftz(base);
    // No bfloat16 is so near 1 that the hardware's error shows.
    if (kSame<T, f16>) log2 = near_one_log2(base, log2);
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

  JAXOPS_FN bool is_moderate() const { return fabsf(y * log2) < kModerate; }
  JAXOPS_FN f32 moderate_value() const { return hardware::exp2_ftz(y * log2); }
};

// For float32. The logarithm and its product with y are pairs of floats, since an error in the
// product is a relative error in the power, and the product reaches 128.
template <bool Hasty>
struct SingleMagnitude {
  f32 y, log2;
  f32 m, e;       // |x| = m * 2**e, with m in about [sqrt(1/2), sqrt(2)].
  f32 p, n;       // |x|**y = p * 2**n, likewise.
  f32 n_rounded;  // n + kRound.
  bool extreme;   // The base is 0, inf, negative or NaN.

  JAXOPS_FN SingleMagnitude(f32 base, f32 exponent, f32 exponent_low) : y(exponent) {
    const bool subnormal = !Hasty && base < 0x1p-126f;
    if (subnormal) base *= 0x1p24f;
    const Split split(base);
    m = split.m;
    e = subnormal ? split.e - 24 : split.e;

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
    extreme = !Hasty && !is_finite(e);
    if (extreme) log2 = e, m = 1;

    n_rounded = fmaf(y, log2, kRound);
    n = n_rounded - kRound;
    f32 r = fmaf(y, log2_low, fmaf(y, log2, -n));
    if (exponent_low != 0) r = fmaf(exponent_low, log2, r);
    // The minimax fit of 2**r on [-1/2, 1/2], good to 2**-28.
    p = fmaf(r, fmaf(r, 0x1.416b82p-13f, 0x1.5f0838p-10f), 0x1.3b2de0p-7f);
    p = fmaf(r, fmaf(r, fmaf(r, p, 0x1.c6af7cp-5f), 0x1.ebfbdcp-3f), 0x1.62e430p-1f);
    p = fmaf(r, p, 1);
    // Where n is far out of range, r is noise. The fit has no root, so this leaves p positive and
    // finite, and n decides alone.
    if (!Hasty) p = fminf(p, 2);
  }

  JAXOPS_FN f32 log() const { return log2 * kLn2; }
  JAXOPS_FN f32 value() const { return times(1); }

  JAXOPS_FN bool is_moderate() const { return fabsf(n) < kModerate; }
  JAXOPS_FN f32 moderate_value() const {
    return bit_cast<f32>(bit_cast<u32>(p) + (bit_cast<u32>(n_rounded) << 23));
  }

  // In two steps, of which only the second can round into the subnormals.
  JAXOPS_FN f32 times(f32 factor) const {
    const f32 last = copysignf(32, n);
    return factor * p * hardware::exp2_ftz(n - last) * hardware::exp2_ftz(last);
  }

  JAXOPS_FN f32 lowered(f32 factor) const {
    const f32 k = extreme ? (y - 1) * log2 : n - e;
    const f32 first = fminf(fmaxf(k, -64), 64);
    return factor * hardware::exp2_ftz(first) * quotient(p, m) * hardware::exp2_ftz(k - first);
  }
};

// For float64. The value is CUDA's own pow. The derivatives, whose bound is 1e-12, take one
// logarithm and the exponential of a root, which stays in range, and are good to 3e-13.
struct DoubleMagnitude {
  f64 base, y, y_low, ln;

  JAXOPS_FN DoubleMagnitude(f64 base, f64 exponent, f64 exponent_low)
      : base(base), y(exponent), y_low(exponent_low), ln(::log(base)) {}

  JAXOPS_FN f64 scaled(f64 factor, f64 exponent) const {
    const f64 root = exp(exponent * ln / 2);
    return factor * root * root;
  }

  JAXOPS_FN f64 log() const { return ln; }
  JAXOPS_FN f64 times(f64 factor) const { return scaled(factor, y); }
  JAXOPS_FN f64 lowered(f64 factor) const { return scaled(factor, y - 1); }

  JAXOPS_FN f64 value() const {
    const f64 power = ::pow(base, y);
    return y_low != 0 && power > 0 && is_finite(power) ? fma(y_low * ln, power, power) : power;
  }
};

}  // namespace jaxops::pow
