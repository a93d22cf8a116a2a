// |x|**y at each accuracy. pow.cuh adds the signs and C99's special cases, so these need not be
// right for |x| = 1, nor where the exponent is 0. A negative base gives NaN. Each offers:
//   log()            ln|x|
//   value()          |x|**y
//   times(factor)    factor * |x|**y, for a factor the size of a logarithm
//   lowered(factor)  factor * |x|**(y - 1), for a finite factor the size of y
// The last two are right even where the power alone overflows or underflows.
#pragma once

#include "ops/pow_log2.cuh"

namespace jaxops::pow {

// Within 2**-100 to 2**100, what rounding a power leaves out is normal too.
constexpr f32 kModerate = 100;

// No bfloat16 is so near 1 that the hardware's error shows.
template <class T>
JAXOPS_FN f32 half_log2(f32 base, f32 by_hardware) {
  return kSame<T, f16> ? near_one_log2(base, by_hardware) : by_hardware;
}

// For 16-bit results, by the hardware's log2 and exp2.
template <class T>
struct HalfMagnitude {
  f32 y, log2;

  JAXOPS_FN HalfMagnitude(f32 base, f32 exponent, f32)
      : y(exponent),
        log2(half_log2<T>(base, kSame<T, bf16> ? hardware::log2(base) : hardware::log2_ftz(base))) {
  }

  JAXOPS_FN f32 scaled(f32 factor, f32 exponent) const {
    if constexpr (kSame<T, f16>) return factor * hardware::exp2_ftz(exponent * log2);
    // bfloat16 has all of float32's range. A power's root stays in range where it does not.
    const f32 root = hardware::exp2_ftz(exponent * log2 * 0.5f);
    return factor * root * root;
  }

  JAXOPS_FN f32 log() const { return log2 * kLn2; }
  JAXOPS_FN f32 value() const {
    // A moderate power is worked out as on the fast path.
    return fabsf(y * log2) < kModerate ? hardware::exp2_ftz(y * log2) : times(1);
  }
  JAXOPS_FN f32 times(f32 factor) const { return scaled(factor, y); }
  JAXOPS_FN f32 lowered(f32 factor) const { return scaled(factor, y - 1); }
};

// A float32 power as p * 2**n.
struct SingleParts {
  f32 y, log2;
  f32 p, n;       // p is in about [sqrt(1/2), sqrt(2)].
  f32 n_rounded;  // n + kRound.

  JAXOPS_FN SingleParts(Log2 of_base, f32 exponent, f32 exponent_low)
      : y(exponent), log2(of_base.rounded) {
    n_rounded = fmaf(y, log2, kRound);
    n = n_rounded - kRound;
    f32 r = fmaf(y, of_base.low, fmaf(y, of_base.high, -n));
    if (exponent_low != 0) r = fmaf(exponent_low, log2, r);
    // The minimax fit of 2**r on [-1/2, 1/2], good to 2**-28.
    p = fmaf(r, fmaf(r, 0x1.416b82p-13f, 0x1.5f0838p-10f), 0x1.3b2de0p-7f);
    p = fmaf(r, fmaf(r, fmaf(r, p, 0x1.c6af7cp-5f), 0x1.ebfbdcp-3f), 0x1.62e430p-1f);
    p = fmaf(r, p, 1);
  }
};

// `Short` says that the base is a bfloat16.
template <bool Short>
struct SingleMagnitude {
  Split split;
  bool extreme;  // The base is 0, inf, negative or NaN.
  SingleParts parts;

  static JAXOPS_FN Split split_any(f32 base) {
    const bool subnormal = base < 0x1p-126f;
    Split split(subnormal ? base * 0x1p24f : base);
    if (subnormal) split.e -= 24;
    return split;
  }

  JAXOPS_FN Log2 logarithm() const {
    const auto [high, low, rounded] = log2_of<Short>(split);
    return {high, low, extreme ? split.e : rounded};
  }

  JAXOPS_FN SingleMagnitude(f32 base, f32 exponent, f32 exponent_low)
      : split(split_any(base)),
        extreme(!is_finite(split.e)),
        parts(logarithm(), exponent, exponent_low) {
    // Where n is far out of range, p is noise. Its polynomial has no root, so this leaves it
    // positive and finite, and n decides alone.
    parts.p = fminf(parts.p, 2);
  }

  JAXOPS_FN f32 log() const { return parts.log2 * kLn2; }
  JAXOPS_FN f32 value() const { return times(1); }

  // In two steps, of which only the second can round into the subnormals.
  JAXOPS_FN f32 times(f32 factor) const {
    const f32 last = copysignf(32, parts.n);
    return factor * parts.p * hardware::exp2_ftz(parts.n - last) * hardware::exp2_ftz(last);
  }

  JAXOPS_FN f32 lowered(f32 factor) const {
    const f32 k = extreme ? (parts.y - 1) * parts.log2 : parts.n - split.e;
    const f32 first = fminf(fmaxf(k, -64), 64), ratio = quotient(parts.p, extreme ? 1 : split.m);
    return factor * hardware::exp2_ftz(first) * ratio * hardware::exp2_ftz(k - first);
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
