// The kernel for programs with no sums. It covers the flat index in aligned vectors, whatever the
// length of a row, and finds the elements of broadcast inputs by division.
//
// Besides the members in operand.cuh, its Spec has:
//   kNearDims    the fewest innermost dimensions that hold a whole vector. A vector leaves them at
//                most once, which spares most of the divisions
//   kSharedDims  an array that varies along these alone is the same in all of a thread's vectors
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Outputs>
struct Map;

template <class Spec, class... Inputs, class... Outputs>
struct Map<Spec, List<Inputs...>, List<Outputs...>> {
  using Index = typename Spec::Index;
  static constexpr int kThreads = Spec::kThreads, kWidth = Spec::kWidth, kVectors = Spec::kVectors;
  static constexpr Dims kAll = kFirstDims<Spec::kRank>;
  static constexpr Dims kNear = Spec::kNearDims, kFar = kAll & ~kNear;

  struct Geometry {
    Box<Spec> space;
    Divisor<Index> period;  // The size of the near dimensions.
  };

  void* const* buffers;
  const Geometry& geometry;

  // Where an array keeps the n-th point of the dimensions `Among`.
  template <Dims Along, Dims Among = kAll>
  JAXOPS_FN Index offset(Index n) const {
    if constexpr ((Along & Among) == Among) return n;
    return geometry.space.template offset<Along & Among>(geometry.space.template point<Among>(n));
  }

  template <class In>
  JAXOPS_FN typename In::Value element(Index offset) const {
    return In::template load<1>(buffers, offset)[0];
  }

  template <class In>
  JAXOPS_FN auto gather(Index first) const {
    constexpr Dims kAlong = In::kAlong;
    Index far = first;
    const Index near = kFar ? geometry.period.peel(far) : first;
    const Index remaining = kFar ? geometry.period - near : kWidth;
    const Index stride = geometry.space.template size<kAlong & kNear>();
    const Index before = offset<kAlong, kFar>(kFar ? far : 0) * stride;
    const Index after = offset<kAlong, kFar>(kFar ? far + (remaining < kWidth) : 0) * stride;

    Array<typename In::Value, kWidth> elements;
    if constexpr ((kAlong & kNear) == 0) {
      const auto early = element<In>(before), late = element<In>(after);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) elements[i] = Index(i) < remaining ? early : late;
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const bool early = Index(i) < remaining;
        elements[i] = element<In>((early ? before : after) +
                                  offset<kAlong, kNear>(early ? near + i : i - remaining));
      }
    }
    return elements;
  }

  template <class In>
  JAXOPS_FN auto load(Index first) const {
    using How = Access<Spec, In::kAlong>;
    if constexpr (How::kUniform) {
      return Array<typename In::Value, kWidth>::filled(element<In>(offset<In::kAlong>(first)));
    } else if constexpr (How::kContiguous) {
      return In::template load<kWidth>(buffers, offset<In::kAlong>(first));
    } else {
      return gather<In>(first);
    }
  }

  JAXOPS_FN void whole_vectors(Index first, Index end) const {
    Arguments<Spec, Inputs...> values;
    // Every load is issued before the first use. A vector past the end reads the thread's first one
    // again, because a branch here would make each load wait for the one before.
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      const Index at = first + p * kThreads * kWidth;
      ((values.template of<Inputs>()[p] = p && !(Inputs::kAlong & ~Spec::kSharedDims)
                                              ? values.template of<Inputs>()[0]
                                              : load<Inputs>(at < end ? at : first)),
       ...);
    }
    if (kVectors > 1) hardware::issue_loads();
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      Results<kVectors, kWidth, Outputs...> results;
      evaluate<Spec>(p, p + 1, values, results);
      const Index at = first + p * kThreads * kWidth;
      if (at < end) (Outputs::store(buffers, at, results.template of<Outputs>()[p]), ...);
    }
  }

  // Each thread takes four elements, so that it owns whole bytes of a mask.
  JAXOPS_FN void tail(Index first, Index end) const {
#pragma unroll 1
    for (Index at = first; at < end && at < first + 4; ++at) {
      FastPath unused;
      Results<1, 1, Outputs...> values;
      Spec::template body<false>(unused, element<Inputs>(offset<Inputs::kAlong>(at))...,
                                 values.template of<Outputs>()[0][0]...);
      (Outputs::store(buffers, at, values.template of<Outputs>()[0]), ...);
    }
  }

  // One more block than the whole vectors need is launched when elements are left over.
  JAXOPS_FN void run() const {
    const Index size = geometry.space.size(), whole = size / kWidth * kWidth;
    const Index block = Index(blockIdx.x) * (kThreads * kVectors * kWidth);
    const Index first = block + threadIdx.x * kWidth;
    if (first < whole) {
      whole_vectors(first, whole);
    } else if (kWidth > 1 && block >= whole) {
      tail(whole + 4 * threadIdx.x, size);
    }
  }
};

}  // namespace jaxops
