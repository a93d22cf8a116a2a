// A summed output, and the end of a job: the block adds up, in shared memory, the totals that feed
// each element. Where several jobs feed one element, each writes a part, and Finish adds the parts.
#pragma once

#include "kernels/tiling.cuh"

namespace jaxops {

template <class... Numbers>
JAXOPS_FN constexpr int largest(Numbers... numbers) {
  int most = 0;
  ((most = numbers > most ? numbers : most), ...);
  return most;
}

// The Spec's `Sums` lists those of its Outputs that are summed.
template <class Spec, class = typename Spec::Sums>
struct Totals;

// What one thread has added up in a job.
template <class Spec, class... Sums>
struct Totals<Spec, List<Sums...>> {
  using Geometry = Tiling<Spec>;
  using Index = typename Spec::Index;
  using Point = typename Geometry::Point;
  static constexpr int kRank = Spec::kRank, kThreads = Spec::kThreads, kWidth = Spec::kWidth;
  static constexpr Dims kLast = 1ull << (kRank - 1);

  // A vector that feeds one element of a sum is folded into one total. So are all of a thread's
  // vectors, unless the sum keeps the dimension along which they are stacked.
  template <class S>
  static constexpr int kFold = Spec::kVectorDims == kLast && !(S::kAlong & kLast) ? kWidth : 1;
  template <class S>
  static constexpr int kVectors = S::kAlong & Spec::kStackDims ? Spec::kVectors : 1;

  Results<Spec::kVectors, kWidth, Sums...> registers;

  JAXOPS_FN Totals() {
#pragma unroll
    for (int k = 0; k < Spec::kVectors * kWidth; ++k) {
      ((registers.template of<Sums>()[k / kWidth][k % kWidth] =
            Sums::Reducer::template none<typename Sums::Value>()),
       ...);
    }
  }

  template <class S>
  JAXOPS_FN void add(int p, bool inside, const Array<typename S::Value, kWidth>& elements) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      auto& total = registers.template of<S>()[p % kVectors<S>][i / kFold<S>];
      total = select(inside, S::Reducer::of(total, elements[i]), total);
    }
  }

  // For a vector and an element that are known only at run time, by which registers cannot be
  // indexed.
  template <class S>
  JAXOPS_FN void add_one(int p, int element, typename S::Value value) {
#pragma unroll
    for (int k = 0; k < kVectors<S> * kWidth; ++k) {
      auto& total = registers.template of<S>()[k / kWidth][k % kWidth];
      const bool fed = k == p % kVectors<S> * kWidth + element / kFold<S>;
      total = select(fed, S::Reducer::of(total, value), total);
    }
  }

  // The sums take turns in it.
  static JAXOPS_FN void* shared() {
    using Widest = If<((sizeof(typename Sums::Value) == 8) || ...), f64, f32>;
    constexpr int kMost = largest(kThreads * kVectors<Sums> * kWidth / kFold<Sums>...);
    __shared__ Widest memory[kMost + kMost / 32];
    return memory;
  }

  // The box that a block's totals fill.
  template <class S>
  static JAXOPS_FN const Box<Spec>& box_of(const Geometry& geometry) {
    return kVectors<S> > 1 ? geometry.tile : geometry.layer;
  }

  // Where shared memory keeps the total of the box's n-th point. One spare word in 32 spreads
  // rows over its banks, which rows of an odd length do by themselves.
  template <class S>
  static JAXOPS_FN typename S::Value& slot(const Box<Spec>& box, u32 n) {
    const bool odd = Spec::kFixed && box.extent[kRank - 1] / kFold<S> % 2;
    n /= kFold<S>;
    return static_cast<typename S::Value*>(shared())[odd ? n : n + n / 32];
  }

  // Adds up the totals in shared memory, and writes the job's part of the sum.
  template <class S>
  static JAXOPS_FN void add_totals(const Geometry& geometry, S sum, Point cell, Index share) {
    using R = typename S::Reducer;
    constexpr Dims kBox = Spec::kLayerDims | (Spec::kStackDims & S::kAlong);
    constexpr Dims kKept = S::kAlong, kDropped = kBox & ~kKept;
    constexpr Dims kApart = Spec::kGridDims & ~kKept & ~Spec::kRunDims;
    // With a run this is done seldom, and unrolling it all is not worth the time to compile.
    constexpr int kUnrolled = !Spec::kFixed ? 1 : Spec::kRunDims ? 4 : 64;
    const auto& [space, layer, tile, grid, runs, shares, columns] = geometry;
    const Box<Spec>& box = box_of<S>(geometry);
    const Point corner = geometry.corner_of(cell);
    const Index part = share * grid.template size<kApart>() + grid.template offset<kApart>(cell);

    // A group of 2**group_bits threads, within one warp, adds the terms of each element.
    const u32 elements = box.template size<kKept & kBox>();
    const u32 terms = u32(box.template size<kDropped>()) / kFold<S>;
    u32 group_bits = 0;
#pragma unroll
    for (u32 bits = 0; bits < 5; ++bits) {
      group_bits += elements <= kThreads >> (bits + 1) && 4u << bits < terms;
    }
    const u32 group = 1u << group_bits, member = threadIdx.x & (group - 1);

#pragma unroll kUnrolled
    for (u32 batch = 0; batch < elements; batch += kThreads >> group_bits) {
      const u32 element = batch + (threadIdx.x >> group_bits);
      Point point = box.template point<kKept & kBox>(element);
      const u32 first = box.template offset<kBox>(point);
      auto total = R::template start<typename S::Value>();
      if (element < elements) {
#pragma unroll kUnrolled
        for (u32 turn = 0; turn < terms; turn += group) {
          const Point term = box.template point<kDropped>((turn + member) * kFold<S>);
          const u32 n = first + box.template offset<kBox>(term);
          if (turn + member < terms) total = R::of(total, slot<S>(box, n));
        }
      }
#pragma unroll kUnrolled
      for (u32 apart = group / 2; apart; apart /= 2) {
        total = R::of(total, __shfl_xor_sync(~0u, total, apart));
      }

      bool writes = member == 0 && element < elements;
#pragma unroll
      for (int d = 0; d < kRank; ++d) {
        point[d] += corner[d];
        if (has(kKept & Spec::kCutDims, d)) writes &= point[d] < space.extent[d];
      }
      if (!writes) continue;
      const Index offset = space.template offset<kKept>(point);
      if (geometry.template parts<S>() == 1) {
        sum.store(offset, total);
      } else {
        sum.parts[part * space.template size<kKept>() + offset] = total;
      }
    }
  }

  // S is a SumArray, so sums that are alike share one copy of the work.
  template <class S>
  static JAXOPS_FN void write(const Geometry& geometry, S sum, Point cell, Index share) {
    for_one_of<sizeof...(Sums)>([=, &geometry] { add_totals(geometry, sum, cell, share); });
  }

  template <class S>
  JAXOPS_FN void spill(const Geometry& geometry) {
    const Box<Spec>& box = box_of<S>(geometry);
    // Whether the box's first layer is one stretch of it.
    const bool stretch = kVectors<S> == 1 || !(Spec::kLayerDims & (Spec::kStackDims - 1));
    const u32 rise = box.offset(geometry.rise());
    const u32 first = stretch ? threadIdx.x * kWidth : box.offset(geometry.seat());
#pragma unroll
    for (int p = 0; p < kVectors<S>; ++p) {
#pragma unroll
      for (int i = 0; i < kWidth; i += kFold<S>) {
        slot<S>(box, first + p * rise + i) = registers.template of<S>()[p][i / kFold<S>];
      }
    }
  }

  template <class S>
  JAXOPS_FN void conclude_one(void* const* buffers, const Geometry& geometry, Point cell,
                              Index share, bool first) {
    if (!first) __syncthreads();
    if (geometry.is_seated()) spill<S>(geometry);
    __syncthreads();
    write(geometry, S::in(buffers), cell, share);
  }

  // `cell` is that of the first tile of the job's run.
  JAXOPS_FN void conclude(void* const* buffers, const Geometry& geometry, Point cell, Index share) {
    int turn = 0;
    (conclude_one<Sums>(buffers, geometry, cell, share, turn++ == 0), ...);
  }
};

}  // namespace jaxops
