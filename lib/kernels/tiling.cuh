// How a kernel with sums divides its index space.
//
// The space is cut into tiles, boxes that a block holds in its registers: each lane of each thread
// owns one slot of the tile. A block takes a job, a run of tiles that differ only along dimensions
// that every sum drops, so a slot feeds the same element of each sum throughout the job.
//
// Besides the members in operand.cuh, the Spec has:
//   kTileDims  the dimensions along which the tile is longer than 1
//   kGridDims  those along which there is more than one tile
//   kRunDims   those that a job runs along
//   kRagged    whether the space ends with less than a pack; only dimension 0 is then cut up
//   kStacked   whether a thread's packs lie above one another, in equal layers of the tile, along
//              a dimension that every sum drops: they then share their totals
//   Layouts    a List of Layout<Along>, one for each way in which an operand is broadcast
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

template <Dims Along>
struct Layout {
  static constexpr Dims kAlong = Along;
};

template <class Spec, class = typename Spec::Layouts>
struct Tiling;

template <class Spec, class... Layouts>
struct Tiling<Spec, List<Layouts...>> {
  using Index = typename Spec::Index;
  using Point = Lanes<Index, Spec::kRank>;
  static constexpr int kRank = Spec::kRank, kLanes = Spec::kLanes, kPacks = Spec::kPacks;
  static constexpr Dims kAll = kFirstDims<kRank>, kRun = Spec::kRunDims;
  static constexpr Dims kTile = Spec::kTileDims, kGrid = Spec::kGridDims;
  static constexpr Dims kOverhung = (kTile & kGrid) | Spec::kRagged;  // Where a tile may overhang.

  // Where a thread's slots lie in an array, from the tile's corner. A slot outside the space reads
  // the corner itself, because a branch would make each load wait for the one before.
  template <class L>
  struct Offsets {
    Lanes<Index, Access<Spec, L::kAlong>::kGathered ? kLanes : 1> pack[kPacks];
  };

  struct Slots : Offsets<Layouts>... {
    bool inside[kPacks];  // Whether each pack lies wholly in the space.
    Dims cut = ~0ull;     // Where the tile that all this describes overhangs the space.

    template <Dims Along>
    JAXOPS_FN auto& of() {
      return static_cast<Offsets<Layout<Along>>&>(*this).pack;
    }
  };

  Box<Index, Spec::kRank> space, tile, grid;  // `grid` counts the tiles along each dimension.
  Divisor<Index> runs;                        // The grid's size without the run dimensions.
  u64 layer;                                  // The slots from one of a thread's packs to the next.
  u64 shares;                                 // The jobs that take turns along one run.

  // How many jobs feed each element of a sum.
  template <class S>
  JAXOPS_FN Index parts() const {
    return Index(shares) * grid.template size<kGrid & ~kRun & ~S::kAlong>();
  }

  // The first slot of one of this thread's packs.
  JAXOPS_FN Index slot(int pack) const {
    return pack * (Spec::kStacked ? Index(layer) : kThreads * kLanes) + threadIdx.x * kLanes;
  }

  JAXOPS_FN Point corner_of(Point cell) const {
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      if (has(kTile, d)) cell[d] *= tile.extent[d];
    }
    return cell;
  }

  JAXOPS_FN Point corner_along_run(const Point& start, Index step) const {
    Point cell = grid.template point<kRun>(step);
#pragma unroll
    for (int d = 0; d < kRank; ++d) cell[d] += start[d];
    return corner_of(cell);
  }

  JAXOPS_FN Dims cut_at(const Point& corner) const {
    Dims cut = 0;
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      const bool overhangs = space.extent[d] - corner[d] < tile.extent[d];
      if (has(kOverhung, d) && overhangs) cut |= 1ull << d;
    }
    return cut;
  }

  template <Dims Along>
  JAXOPS_FN void place(const Point& corner, Slots& slots, int p) const {
    // The last tile of a ragged space may not hold one whole pack, but the array's start does.
    const bool last = Spec::kRagged && has(slots.cut, 0);
    const Index spare = last ? -space.template offset<Along>(corner) : 0;
#pragma unroll
    for (int i = 0; i < (Access<Spec, Along>::kGathered ? kLanes : 1); ++i) {
      const Index offset = space.template offset<Along>(tile.template point<kTile>(slot(p) + i));
      slots.template of<Along>()[p][i] = slots.inside[p] ? offset : spare;
    }
  }

  // Fits the slots to a tile. Most tiles are whole, and find them already fitted.
  JAXOPS_FN void fit(const Point& corner, Slots& slots) const {
    const Dims cut = cut_at(corner);
    if (cut == slots.cut) return;
    slots.cut = cut;
    Point room;
#pragma unroll
    for (int d = 0; d < kRank; ++d) room[d] = space.extent[d] - corner[d];
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Point point = tile.template point<kTile>(slot(p));
      bool inside = Spec::kStacked ? slot(0) < Index(layer) : slot(p) < tile.template size<kTile>();
#pragma unroll
      for (int d = 0; d < kRank; ++d) inside &= !has(kOverhung, d) || point[d] < room[d];
      const Index left = room[0] * space.template size<kAll & ~1ull>() - slot(p);
      slots.inside[p] = inside && (!Spec::kRagged || left >= kLanes);
      (place<Layouts::kAlong>(corner, slots, p), ...);
    }
  }
};

}  // namespace jaxops
