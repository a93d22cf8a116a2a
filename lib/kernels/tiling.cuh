// How a kernel with sums divides its index space.
//
// A layer is a box in which each thread of a block has a seat: one vector. A tile is kVectors
// layers, stacked along one dimension. A block takes a job, a run of tiles that differ only along
// dimensions that every sum drops, so a register feeds the same element of each sum throughout the
// job.
//
// Besides the members in operand.cuh, the Spec has these sets of dimensions:
//   kLayerDims  those along which the layer is longer than 1
//   kStackDims  the one along which the layers are stacked, if there are several
//   kGridDims   those along which there is more than one tile
//   kRunDims    those that a job runs along
//   kCutDims    those along which the last tile may overhang the space
// and kRagged: whether the space ends with less than a vector. Only dimension 0 is then cut up.
#pragma once

#include "kernels/reducer.cuh"

namespace jaxops {

template <class Spec>
struct Tiling {
  using Index = typename Spec::Index;
  using Point = typename Box<Spec>::Point;
  static constexpr int kRank = Spec::kRank, kWidth = Spec::kWidth;
  static constexpr Dims kAll = Box<Spec>::kAll;
  static constexpr Dims kStack = Spec::kStackDims, kRun = Spec::kRunDims, kCut = Spec::kCutDims;

  // Where a thread is in one tile.
  struct Place {
    Point corner;
    Index offset;                 // Of its first vector, in a full-size array.
    bool present;                 // Whether that vector lies wholly in the space.
    bool inside[Spec::kVectors];  // If so, whether each does.

    // The vector to load for vector p. One outside the space reads the first again, because a
    // branch would make each load wait for the one before.
    JAXOPS_FN int source(int p) const { return select(inside[p], p, 0); }
  };

  Box<Spec> space, layer, tile, grid;  // `grid` counts the tiles along each dimension.
  Divisor<Index> runs;                 // The grid's size without the run dimensions.
  u64 shares;                          // The jobs that take turns along one run.
  Columns<typename Spec::Sums> columns;

  // How many jobs feed each element of a sum.
  template <class S>
  JAXOPS_FN Index parts() const {
    return Index(shares) * grid.template size<Spec::kGridDims & ~kRun & ~S::kAlong>();
  }

  // A block is whole warps, which may be a few threads more than a layer has vectors.
  JAXOPS_FN bool is_seated() const { return threadIdx.x * kWidth < layer.size(); }

  JAXOPS_FN Point seat(int element = 0) const {
    return layer.template point<Spec::kLayerDims>(threadIdx.x * kWidth + element);
  }

  // From one layer of a tile to the next.
  JAXOPS_FN Point rise() const {
    Point rise;
#pragma unroll
    for (int d = 0; d < kRank; ++d) rise[d] = has(kStack, d) ? Index(layer.extent[d]) : 0;
    return rise;
  }

  JAXOPS_FN Point corner_of(Point cell) const {
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      if (has(Spec::kLayerDims | kStack, d)) cell[d] *= tile.extent[d];
    }
    return cell;
  }

  JAXOPS_FN Point corner_along_run(const Point& start, Index step) const {
    Point cell = grid.template point<kRun>(step);
#pragma unroll
    for (int d = 0; d < kRank; ++d) cell[d] += start[d];
    return corner_of(cell);
  }

  // Where an array keeps an element of this thread's first vector.
  template <Dims Along = kAll>
  JAXOPS_FN Index offset(const Point& corner, int element = 0) const {
    // A layer of whole rows is one stretch of a full-size array.
    const bool stretch = Along == kAll && !((Spec::kGridDims | kStack) & ~1ull);
    return space.template offset<Along>(corner) +
           (stretch ? threadIdx.x * kWidth + element : space.template offset<Along>(seat(element)));
  }

  // How much further on it keeps each next vector.
  template <Dims Along = kAll>
  JAXOPS_FN Index distance() const {
    return space.template offset<Along>(rise());
  }

  JAXOPS_FN Place place(const Point& corner) const {
    const Point seat = this->seat();
    Place place = {corner, offset(corner), true};
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      if (has(kCut, d)) place.present &= corner[d] + seat[d] < space.extent[d];
    }
    // Along the stack. A ragged space is measured in elements, and ends with its last whole vector.
    constexpr Dims kRuler = Spec::kRagged ? kAll : kStack;
    const Index unit = Spec::kRagged ? kWidth : 1;
    const Index top = space.template size<kRuler>() / unit * unit;
    const Index own = space.template offset<kRuler>(corner) + space.template offset<kRuler>(seat);
    const Index step = layer.template size<kRuler>(), last = top % tile.template size<kRuler>();
    if (Spec::kRagged) place.present = own < top;
#pragma unroll
    for (int p = 0; p < Spec::kVectors; ++p) {
      // The whole layers of the last tile need no test.
      const bool always = !p || !(kCut & kStack) || (Spec::kFixed && (p + 1) * step <= last);
      place.inside[p] = always || own + p * step < top;
    }
    return place;
  }
};

}  // namespace jaxops
