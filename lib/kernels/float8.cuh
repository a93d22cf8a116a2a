// The two 8-bit floats, rounded to nearest even. As in XLA, too large a value becomes infinite in
// e5m2, and NaN in e4m3fn, which has no infinity.
#pragma once

#include "kernels/hardware.cuh"

namespace jaxops {

template <bool E5M2>
struct Float8 {
  static constexpr int kMantissa = E5M2 ? 2 : 3, kBias = E5M2 ? 15 : 7;
  static constexpr u32 kLargest = E5M2 ? 0x7b : 0x7e;  // The code after it is that of an overflow.
  // The last float32 that rounds to it. Only e4m3fn's is even, and so takes the tie.
  static constexpr f32 kLastFinite = E5M2 ? 0x1.dffffep15f : 464.0f;

  // Both are the top of a float16, whose exponent has a bias of 15.
  static JAXOPS_FN f32 decode(u8 code) {
    if constexpr (E5M2) return hardware::from_f16(code << 8);
    const u32 size = code & 0x7f, half = size == 0x7f ? 0x7fff : size << 7;
    return hardware::from_f16((code & 0x80) << 8 | half) * 256;
  }

  // The first in the low byte.
  static JAXOPS_FN u32 encode_pair(f32 low, f32 high) {
    const u32 overflows = (fabs(low) > kLastFinite) | (fabs(high) > kLastFinite) << 8;
    return saturated_pair(low, high) + overflows;
  }

#if __CUDA_ARCH__ >= 890

  static JAXOPS_FN u32 saturated_pair(f32 low, f32 high) {
    return E5M2 ? hardware::to_e5m2_pair(low, high) : hardware::to_e4m3_pair(low, high);
  }

#else

  static JAXOPS_FN u32 saturated_pair(f32 low, f32 high) {
    return saturated(low) | saturated(high) << 8;
  }

  static JAXOPS_FN u32 saturated(f32 x) {
    constexpr int kDropped = 23 - kMantissa;
    const u32 bits = bit_cast<u32>(fabs(x));
    u32 code;
    if (x != x) {
      code = 0x7f;
    } else if (fabs(x) > kLastFinite) {
      code = kLargest;
    } else if (bits >> 23 <= 127 - kBias) {  // Subnormal: a whole number of the smallest.
      code = u32(rint(fabs(x) * (1 << (kBias + kMantissa - 1))));
    } else {
      const u32 rounded = bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
      code = (rounded >> kDropped) - ((127 - kBias) << kMantissa);
    }
    return code | bit_cast<u32>(x) >> 31 << 7;
  }

#endif
};

}  // namespace jaxops
