// |x|**y on the fast path: for a base that is normal, and a power far from both ends of the range.
// With `Zeros`, also for a base of 0, which is too common to be left to the complete form. Each
// offers:
//   value(fast)      |x|**y
//   lowered(fast)    |x|**(y - 1)
//   times_log(fast)  ln|x| * |x|**y
//   kMasks            whether the derivatives that these give are 0 wherever they are masked
#pragma once

#include "ops/pow_magnitude.cuh"

namespace jaxops::pow {

// It stands for log2(0) in 0**(y - 1). Unlike -inf it gives 1 for y = 1, and 0 or inf for the rest.
constexpr f32 kLogOfZero = -0x1p100f;

// The hardware's functions take a base of 0 as it comes.
template <class T, bool Zeros>
struct FastHalf {
  static constexpr bool kMasks = !Zeros;

  f32 y, log2;
  bool zero;

  JAXOPS_FN FastHalf(f32 base, f32 exponent, f32)
      : y(exponent),
        log2(half_log2<T>(base, hardware::log2_ftz(base))),
        zero(Zeros & (base == 0)) {}

  JAXOPS_FN f32 exp2(f32 k, FastPath& fast) const {
    fast.require((fabsf(k) < kModerate) | zero);
    return hardware::exp2_ftz(k);
  }

  JAXOPS_FN f32 value(FastPath& fast) const {
    return select<f32>(Zeros & (y == 0), 1, exp2(y * log2, fast));
  }

  JAXOPS_FN f32 lowered(FastPath& fast) const {
    if (Zeros) fast.require(is_finite(y));  // Or its product with a power of 0 would be NaN.
    return exp2((y - 1) * (Zeros ? fmaxf(log2, kLogOfZero) : log2), fast);
  }

  JAXOPS_FN f32 times_log(FastPath& fast) const { return log2 * kLn2 * exp2(y * log2, fast); }
};

// A base of 0 stands aside for 1, and a select restores it.
template <bool Short, bool Zeros>
struct FastSingle {
  static constexpr bool kMasks = true;

  bool zero;
  f32 base;
  SingleParts parts;

  JAXOPS_FN FastSingle(f32 x, f32 exponent, f32 exponent_low)
      : zero(Zeros & (x == 0)),
        base(select<f32>(zero, 1, x)),
        parts(log2_of<Short>(base), exponent, exponent_low) {}

  JAXOPS_FN f32 power(FastPath& fast) const {
    fast.require(fabsf(parts.n) < kModerate);
    if (Short) fast.require(fabsf(parts.log2) < 126);
    return bit_cast<f32>(bit_cast<u32>(parts.p) + (bit_cast<u32>(parts.n_rounded) << 23));
  }

  JAXOPS_FN f32 value(FastPath& fast) const {
    const f32 of_zero = hardware::once(select<f32>(parts.y < 0, infinity<f32>(), parts.y == 0));
    return select(zero, of_zero, power(fast));
  }

  JAXOPS_FN f32 lowered(FastPath& fast) const {
    const f32 lowered = quotient(power(fast), base);  // NaN if it overflows.
    fast.require(lowered >= 0x1p-126f);
    const f32 of_zero = hardware::exp2_ftz(fmaf(parts.y, kLogOfZero, -kLogOfZero));
    return select(zero & (parts.y != 0), of_zero, lowered);
  }

  JAXOPS_FN f32 times_log(FastPath& fast) const {
    return select(zero & (parts.y < 0), -infinity<f32>(), parts.log2 * kLn2 * power(fast));
  }
};

}  // namespace jaxops::pow
