// log2 as a pair of floats, for float32 powers: an error in its product with y is a relative error
// in the power, and the product reaches 128.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::pow {

struct Log2 {
  f32 high, low;
  f32 rounded;  // Their sum.
};

// log2(m) = (2 / ln 2) atanh(q), where q = (m - 1) / (m + 1).
JAXOPS_FN Log2 log2_by_series(f32 m, f32 e) {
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
  const f32 rounded = high + low;
  return {rounded, low - (rounded - high), rounded};
}

// log2(1 + f) - f, for each fraction f that has so many bits. `high` is a multiple of 2**-16, so
// that adding any exponent to it is exact.
template <int Bits>
struct Log2Table {
  struct alignas(8) {
    f32 high, low;
  } entry[1 << Bits] = {};

  JAXOPS_FN constexpr Log2Table() {
    for (int i = 0; i < 1 << Bits; ++i) {
      const f64 f = f64(i) / (1 << Bits), q = f / (2 + f);
      f64 atanh_over_q = 0;
      for (int k = 29; k > 0; k -= 2) atanh_over_q = atanh_over_q * q * q + 1.0 / k;
      const f64 excess = atanh_over_q * q * 0x1.71547652b82fep+1 - f;
      const f64 high = int(excess * 0x1p16 + 0.5) * 0x1p-16;
      entry[i] = {f32(high), f32(excess - high)};
    }
  }
};

// As a template, it is worked out only for the kernels that use it.
template <int Bits>
__device__ constexpr Log2Table<Bits> kLog2Table;

// log2(m) + e, for a bfloat16 m. Unless m is positive and normal, |log2(m)| comes out as 126 or
// more.
template <int Bits = 7>
JAXOPS_FN Log2 log2_by_table(f32 m, f32 e = -0.0f) {
  // Read as a fixed-point number, the bits of m are its biased exponent plus its fraction.
  const u32 bits = bit_cast<u32>(m) >> 16;
  const f32 linear = bit_cast<f32>(bit_cast<u32>(0x1p16f) | bits) - (0x1p16f + 127);
  const auto excess = kLog2Table<Bits>.entry[bits % (1 << Bits)];
  const f32 high = linear + excess.high + e;
  return {high, excess.low, high + excess.low};
}

template <bool Short>
JAXOPS_FN Log2 log2_of(Split x) {
  if constexpr (Short) {
    return log2_by_table(x.m, x.e);
  } else {
    return log2_by_series(x.m, x.e);
  }
}

// Of a positive, normal x. A bfloat16 need not be split.
template <bool Short>
JAXOPS_FN Log2 log2_of(f32 x) {
  if constexpr (Short) {
    return log2_by_table(x);
  } else {
    return log2_of<false>(Split(x));
  }
}

}  // namespace jaxops::pow
