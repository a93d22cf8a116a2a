// The sensitivities that a loop carries forwards. jaxops/passes/widening.py says why.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::sensitivity {

JAXOPS_FN bool is_zero(f32 x) { return x == 0; }

// By its bits, since on most cards a comparison in float64 is as slow as a product.
JAXOPS_FN bool is_zero(f64 x) {
  const u64 bits = bit_cast<u64>(x);
  return !((u32(bits >> 32) & 0x7fffffff) | u32(bits));
}

// Doing this at every step would add a third to the work. Once a batch is enough unless a
// sensitivity grows by over 2**37 at each of its 16 steps.
JAXOPS_FN f64 bounded(f64 x, bool starts_batch) {
  while (starts_batch && fabs(x) >= 0x1p420 && is_finite(x)) x *= 0x1p-128;
  return x;
}

}  // namespace jaxops::sensitivity
