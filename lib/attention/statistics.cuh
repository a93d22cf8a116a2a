// Gathers what the backward pass needs of each query.
//
// The mean of the weights' gradients is sum(dO * O). Each weight's own gradient is nearly that when
// the values share a large mean, so it is taken from the unrounded O, and from dO as products see
// it.
#pragma once

#include "attention/softmax.cuh"

namespace jaxops::attention {

struct alignas(8) Normaliser {
  f32 most, log2_total;
};

struct Statistics {
  Normaliser normaliser;
  f32 mean;
  bool is_starved;
};

// Those of two neighbouring queries, as a thread that has both for columns loads them.
struct alignas(16) Saved {
  Normaliser normalisers[2];
  f32 means[2];
  u32 is_starved[2];  // Whether any query of their block is.

  JAXOPS_FN Statistics get(int i) const { return {normalisers[i], means[i], is_starved[i] != 0}; }

  JAXOPS_FN void set(int i, Statistics x) {
    normalisers[i] = x.normaliser, means[i] = x.mean, is_starved[i] = x.is_starved;
  }
};

template <class Spec>
JAXOPS_FN Saved& saved(Point at) {
  return *reinterpret_cast<Saved*>(Spec::Saved::address(at.buffers, at.batch, at.query & ~1, 0));
}

template <class Spec>
JAXOPS_FN bool was_starved(Point at) {
  if constexpr (Spec::kMayStarve) return saved<Spec>(at).is_starved[0];
  return false;
}

// A quad calls it together.
template <class Spec>
JAXOPS_FN Statistics statistics_of(Point at) {
  using O = typename Spec::O;
  f32 mean = 0;
#pragma unroll
  for (int first = 0; first < O::kWidth; first += 32) {
    const int column = first + 8 * (lane() % 4);
    if (column >= O::kWidth) break;
    const auto result = O::load(at.buffers, at.batch, at.query, column);
    const auto cotangent = Spec::DO::load(at.buffers, at.batch, at.query, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      f32 o = result[i], g = cotangent[i];
      if constexpr (kPresent<typename Spec::Remainder>) {
        o += Spec::Remainder::load(at.buffers, at.batch, at.query, column)[i];
      }
      if constexpr (!kHalf<typename Spec::Element>) g = bit_cast<f32>(hardware::to_tf32(g));
      mean = fmaf(o, g, mean);
    }
  }
  mean = sum_in_quad(mean);

  const f32 most = Spec::Most::load(at), total = Spec::Total::load(at);
  if constexpr (kPresent<typename Spec::DTotal>) mean -= Spec::DTotal::load(at) * total;
  const bool is_starved = starves<Spec>(most);
  if (total == 0 && !Spec::kEmptyIsNan) return {{0, infinity<f32>()}, 0, false};
  return {{most, hardware::log2(total)}, mean, is_starved};
}

}  // namespace jaxops::attention
