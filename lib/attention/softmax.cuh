// The online softmax: a row's maximum and its sum so far, as its tiles go by.
#pragma once

#include "attention/fragment.cuh"

namespace jaxops::attention {

constexpr f32 kLog2E = 0x1.715476p0f;

// The maximum has come off before this scaling, since scores may be as large as a float32 allows.
JAXOPS_FN f32 probability(f32 shifted, f32 log2_total) {
  return hardware::exp2_ftz(fmaf(shifted, kLog2E, -log2_total));
}

// No score in a dead tile is above kDead. So its weights round to 0, unless a row has nothing
// much higher, as one has that is all padding. Such a row must visit the dead tiles too.
template <class Spec>
JAXOPS_FN bool starves(f32 most) {
  return Spec::kMayStarve && most <= Spec::kDead + 128;
}

template <class Spec>
struct OnlineSoftmax {
  static constexpr int kRows = 2 * Spec::kSlabs;
  // Below this, rounding the maximum times log2(e) changes a weight by less than 2**-16 of it.
  static constexpr f32 kModest = 256;

  f32 most[kRows], total[kRows];  // A total is the thread's share of it.

  JAXOPS_FN OnlineSoftmax() {
#pragma unroll
    for (int r = 0; r < kRows; ++r) most[r] = -infinity<f32>(), total[r] = 0;
  }

  // Replaces x by exp(scale * x - most), and brings the sums so far to the new maximum.
  template <class Scores, class Sums>
  JAXOPS_FN void exponentiate(Scores& x, f32 scale, Sums& sums) {
    f32 shift[kRows], shrink[kRows];
    bool is_modest = true;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      f32 highest = x[r / 2 * Scores::kSlab + r % 2 * 2];
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        if (Scores::row(i) == r) highest = maximum(highest, x[i]);
      }
      highest = maximum(most[r], maximum_in_quad(highest) * scale);
      shift[r] = highest == -infinity<f32>() ? 0 : highest;
      shrink[r] = hardware::exp2_ftz((most[r] - shift[r]) * kLog2E);
      most[r] = highest, total[r] *= shrink[r];
      is_modest &= fabsf(shift[r]) < kModest;
    }
    if (hardware::ballot(!is_modest)) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) x[i] = x[i] * scale - shift[Scores::row(i)];
#pragma unroll
      for (int r = 0; r < kRows; ++r) shift[r] = 0;
      scale = 1;
    }
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      x[i] = hardware::exp2_ftz(fmaf(x[i], scale * kLog2E, shift[Scores::row(i)] * -kLog2E));
    }
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) sums[i] *= shrink[Sums::row(i)];
  }
};

}  // namespace jaxops::attention
