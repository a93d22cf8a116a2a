// A summed output, and the end of a job: the block adds up, in shared memory, the slots that feed
// each element. Where several jobs feed one element, each writes a part, and Finish adds the parts.
#pragma once

#include "kernels/tiling.cuh"

namespace jaxops {

// An array of T that sums the program's values of type V over the dimensions outside `Along`.
template <class T, class V, Dims Along>
struct SumArray {
  using Value = V;
  static constexpr Dims kAlong = Along;

  void* array;
  V* parts;  // One after another, each laid out as the array is.

  template <class Index>
  JAXOPS_FN void store(Index offset, V total) const {
    Pack<T, 1>::store(array, offset, Lanes<V, 1>{total});
  }
};

template <int Buffer, int Scratch, class T, class V, Dims Along>
struct Sum {
  using Value = V;
  static constexpr bool kSummed = true;
  static constexpr Dims kAlong = Along;

  static JAXOPS_FN SumArray<T, V, Along> in(void* const* buffers) {
    return {buffers[Buffer], static_cast<V*>(buffers[Scratch])};
  }
};

// Calls `work`. With many sums, a copy of it for each would take minutes to compile.
template <class Work>
__device__ __attribute__((noinline)) void out_of_line(Work work) {
  work();
}

template <int Sums, class Work>
JAXOPS_FN void for_one_of(Work work) {
  if constexpr (Sums > 8) {
    out_of_line(work);
  } else {
    work();
  }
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
  static constexpr int kRank = Spec::kRank, kLanes = Spec::kLanes;
  static constexpr int kPacks = Spec::kStacked ? 1 : Spec::kPacks;
  static constexpr Dims kTile = Spec::kTileDims, kLast = 1ull << (kRank - 1);

  // A pack that feeds one element of a sum is added into its first lane.
  template <class S>
  static constexpr int kFold = Spec::kPackDims == kLast && !(S::kAlong & kLast) ? kLanes : 1;

  Registers<kPacks, kLanes, Sums...> registers = {};

  template <class S>
  JAXOPS_FN void add(int p, bool inside, const Lanes<typename S::Value, kLanes>& lanes) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      auto& total = registers.template of<S>()[p % kPacks][i / kFold<S>];
      total = select(inside, total + lanes[i], total);
    }
  }

  // For a slot that is known only at run time, by which registers cannot be indexed.
  template <class S>
  JAXOPS_FN void add_one(int p, int lane, typename S::Value value) {
#pragma unroll
    for (int k = 0; k < kPacks * kLanes; ++k) {
      const bool own = k == p % kPacks * kLanes + lane / kFold<S>;
      registers.template of<S>()[k / kLanes][k % kLanes] += own ? value : 0;
    }
  }

  // One spare word in 32 spreads slots a power of two apart over the banks of shared memory.
  static JAXOPS_FN u32 spread(u32 slot) { return slot + slot / 32; }

  // The sums take turns in it.
  static JAXOPS_FN void* shared() {
    using Widest = If<(kSame<typename Sums::Value, f64> || ...), f64, f32>;
    constexpr int kSlots = kThreads * kPacks * kLanes;
    __shared__ Widest memory[kSlots + kSlots / 32];
    return memory;
  }

  // Adds up the slots in shared memory, and writes the job's part of the sum.
  template <class S>
  static JAXOPS_FN void add_slots(const Geometry& geometry, S sum, Point cell, Point corner,
                                  Index share) {
    using V = typename S::Value;
    constexpr Dims kKept = S::kAlong, kDropped = kTile & ~kKept;
    constexpr u32 kStep = kFold<S>;
    const auto& [space, tile, grid, runs, layer, shares] = geometry;
    const V* const memory = static_cast<V*>(shared());

    // A team of 2**team_bits threads, within one warp, adds the terms of each element.
    const u32 elements = tile.template size<kKept & kTile>();
    const u32 terms = u32(tile.template size<kDropped>()) / (Spec::kPacks / kPacks);
    u32 team_bits = 0;
    while (team_bits < 5 && elements << (team_bits + 1) <= kThreads && kStep << team_bits < terms) {
      ++team_bits;
    }
    const u32 team = 1u << team_bits, member = threadIdx.x & (team - 1);
    constexpr Dims kApart = Spec::kGridDims & ~kKept & ~Spec::kRunDims;
    const Index part = share * grid.template size<kApart>() + grid.template offset<kApart>(cell);

    for (u32 round = 0; round < elements; round += kThreads >> team_bits) {
      const u32 element = round + (threadIdx.x >> team_bits);
      Point point = tile.template point<kKept & kTile>(element);
      const u32 first = tile.template offset<kTile>(point);
      V total = 0;
      if (element < elements) {
#pragma unroll 1
        for (u32 term = member * kStep; term < terms; term += team * kStep) {
          const u32 at =
              first + u32(tile.template offset<kTile>(tile.template point<kDropped>(term)));
          total += memory[spread(at / kStep)];
        }
      }
#pragma unroll 1
      for (u32 apart = team / 2; apart; apart /= 2) total += __shfl_xor_sync(~0u, total, apart);

      bool writes = member == 0 && element < elements;
#pragma unroll
      for (int d = 0; d < kRank; ++d) {
        point[d] += corner[d];
        if (has(kKept & Geometry::kOverhung, d)) writes &= point[d] < space.extent[d];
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

  template <class S>
  static JAXOPS_FN void write(const Geometry& geometry, S sum, Point cell, Point corner,
                              Index share) {
    for_one_of<sizeof...(Sums)>([=, &geometry] { add_slots(geometry, sum, cell, corner, share); });
  }

  template <class S>
  JAXOPS_FN void spill(const Geometry& geometry) {
    __syncthreads();
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
#pragma unroll
      for (u32 i = 0; i < kLanes / kFold<S>; ++i) {
        const u32 at = spread(u32(geometry.slot(p)) / kFold<S> + i);
        static_cast<typename S::Value*>(shared())[at] = registers.template of<S>()[p][i];
      }
    }
    __syncthreads();
  }

  // `cell` and `corner` are of the first tile of the job's run.
  JAXOPS_FN void conclude(void* const* buffers, const Geometry& geometry, Point cell, Point corner,
                          Index share) {
    ((spill<Sums>(geometry), write(geometry, Sums::in(buffers), cell, corner, share)), ...);
  }
};

}  // namespace jaxops
