// The kernel for programs with sums, over any dimensions, in an order that the shapes alone fix.
// tiling.cuh explains layers, tiles and jobs. Within a job each element of a vector adds into a
// register, and inputs that are broadcast along the run are loaded once.
//
// If the Spec has kStaged, the next tile of each full-size input is copied to shared memory while
// the program runs on this one.
#pragma once

#include "kernels/sum.cuh"

namespace jaxops {

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Outputs>
struct Reduce;

template <class Spec, class... Inputs, class... Outputs>
struct Reduce<Spec, List<Inputs...>, List<Outputs...>> {
  using Geometry = Tiling<Spec>;
  using Index = typename Spec::Index;
  using Point = typename Geometry::Point;
  using Place = typename Geometry::Place;
  static constexpr int kWidth = Spec::kWidth, kVectors = Spec::kVectors;
  static constexpr int kTogether = kWidth < 4 ? 4 / kWidth : 1;  // The vectors of one evaluation.
  static constexpr Dims kRun = Spec::kRunDims;

  using Values = Arguments<Spec, Inputs...>;
  using Outcome = Results<kVectors, kWidth, Outputs...>;
  using Sums = Totals<Spec>;

  template <class In>
  static constexpr bool kStream = In::kInMemory && In::kAlong == Geometry::kAll;
  template <class In>
  static constexpr bool kStaged = Spec::kStaged && kStream<In>;
  template <class In>
  static constexpr bool kHeld = kRun && !(In::kAlong & kRun);  // Throughout a run.

  void* const* buffers;
  const Geometry& geometry;

  template <class In>
  JAXOPS_FN void load(const Place& place, Values& values) const {
    using How = Access<Spec, In::kAlong>;
    constexpr int kOffsets = How::kGathered ? kWidth : 1;
    constexpr int kDistinct = In::kAlong & Spec::kStackDims ? kVectors : 1;
    Index offsets[kOffsets];
#pragma unroll
    for (int i = 0; i < kOffsets; ++i) {
      offsets[i] = geometry.template offset<In::kAlong>(place.corner, i);
    }
    auto& vectors = values.template of<In>();
#pragma unroll
    for (int p = 0; p < kDistinct; ++p) {
      const Index rise = place.source(p) * geometry.template distance<In::kAlong>();
      if constexpr (kStream<In>) {
        vectors[p] = In::template stream<kWidth>(buffers, offsets[0], rise);
      } else if constexpr (How::kContiguous) {
        vectors[p] = In::template load<kWidth>(buffers, offsets[0], rise);
      } else {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          vectors[p][i] = In::template load<1>(buffers, offsets[i % kOffsets], rise)[0];
        }
      }
    }
#pragma unroll
    for (int p = kDistinct; p < kVectors; ++p) vectors[p] = vectors[0];
  }

  // Loads the inputs that are held throughout a run, or else the others that are not staged.
  template <bool Held, class In>
  JAXOPS_FN void load_if(const Place& place, Values& values) const {
    if constexpr (kHeld<In> == Held && !kStaged<In>) load<In>(place, values);
  }

  // A thread's own room for a vector, on one of two sides. No other thread touches it.
  template <class In>
  static JAXOPS_FN auto* staging(u32 side, int p) {
    using Words = typename Vector<typename In::Element, kWidth>::Words;
    __shared__ Words memory[2][kVectors][Spec::kThreads];
    return &memory[side][p][threadIdx.x];
  }

  template <class In>
  JAXOPS_FN void stage(const Place& place, u32 side) const {
    if constexpr (kStaged<In>) {
#pragma unroll
      for (int p = 0; p < kVectors; ++p) {
        const Index rise = place.source(p) * geometry.distance();
        In::template copy<kWidth>(staging<In>(side, p), buffers, place.offset, rise);
      }
    }
  }

  template <class In>
  JAXOPS_FN void unstage(u32 side, int p, Values& values) const {
    if constexpr (kStaged<In>) {
      values.template of<In>()[p] = {*staging<In>(side, p), 0};
    }
  }

  template <class Out>
  JAXOPS_FN void keep(const Place& place, int p, Outcome& results, Sums& totals) const {
    const auto& elements = results.template of<Out>()[p];
    if constexpr (Out::kSummed) {
      totals.template add<Out>(p, place.inside[p], elements);
    } else if (place.inside[p]) {
      Out::store(buffers, place.offset, elements, p * geometry.distance());
    }
  }

  template <class Out>
  JAXOPS_FN void keep_one(Index at, int p, int element, typename Out::Value value,
                          Sums& totals) const {
    if constexpr (Out::kSummed) {
      totals.template add_one<Out>(p, element, value);
    } else {
      Out::store(buffers, at, Array<typename Out::Value, 1>{value});
    }
  }

  // The elements after the last whole vector of a ragged space, by the thread in whose seat they
  // lie, if they are in the tile at `corner`.
  JAXOPS_FN void leftovers(const Point& corner, Sums& totals) const {
    const Index size = geometry.space.size(), whole = size / kWidth * kWidth;
    const Index first = whole - geometry.space.offset(corner), layer = geometry.layer.size();
    if (first >= geometry.tile.size() || first % layer != threadIdx.x * kWidth) return;
#pragma unroll 1
    for (Index at = whole; at < size; ++at) {
      const Point point = geometry.space.point(at);
      FastPath unused;
      Results<1, 1, Outputs...> results;
      Spec::template body<false>(
          unused,
          Inputs::template load<1>(buffers,
                                   geometry.space.template offset<Inputs::kAlong>(point))[0]...,
          results.template of<Outputs>()[0][0]...);
      (keep_one<Outputs>(at, first / layer, at - whole, results.template of<Outputs>()[0][0],
                         totals),
       ...);
    }
  }

  JAXOPS_FN void visit(const Place& place, u32 side, Values& values, Sums& totals) const {
    (load_if<false, Inputs>(place, values), ...);
    if constexpr (Spec::kStaged) {
      hardware::await_all_but_last_copies();
    } else if constexpr (kVectors > 1) {
      hardware::issue_loads();
    }
#pragma unroll
    for (int first = 0; first < kVectors; first += kTogether) {
      if (!place.inside[first]) break;
      const int end = minimum(first + kTogether, kVectors);
#pragma unroll
      for (int p = first; p < end; ++p) (unstage<Inputs>(side, p, values), ...);
      Outcome results;
      evaluate<Spec>(first, end, values, results);
#pragma unroll
      for (int p = first; p < end; ++p) (keep<Outputs>(place, p, results, totals), ...);
    }
  }

  JAXOPS_FN void stage_tile(const Point& corner, u32 side, bool wanted) const {
    if constexpr (Spec::kStaged) {
      const Place place = geometry.place(corner);
      if (wanted && place.present) (stage<Inputs>(place, side), ...);
      hardware::commit_copies();
    }
  }

  // Visits a job's share of the run from the cell `start`, and returns the corner of its last tile.
  JAXOPS_FN Point persistent_loop(const Point& start, Index share, Sums& totals) const {
    Values values = {};
    if constexpr (kRun != 0) {
      const Place first = geometry.place(geometry.corner_of(start));
      if (first.present) (load_if<true, Inputs>(first, values), ...);
    }
    const Index shares = geometry.shares, length = geometry.grid.template size<kRun>();
    Point corner = geometry.corner_along_run(start, share);
    stage_tile(corner, 0, true);
    u32 side = 0;
#pragma unroll 1
    for (Index step = share + shares;; step += shares, side ^= 1) {
      const Point next = geometry.corner_along_run(start, step);
      stage_tile(next, side ^ 1, step < length);
      const Place place = geometry.place(corner);
      if (place.present) visit(place, side, values, totals);
      if (!kRun || step >= length) return corner;
      corner = next;
    }
  }

  // Neighbouring blocks take neighbouring tiles, so those in flight cross memory together.
  JAXOPS_FN void run() const {
    Index share = blockIdx.x;
    const Index run = kRun ? geometry.runs.peel(share) : share;
    const Point start = geometry.grid.template point<Spec::kGridDims & ~kRun>(run);
    if (!kRun) share = 0;
    Sums totals;
    if (geometry.is_seated()) {
      const Point last = persistent_loop(start, share, totals);
      if constexpr (Spec::kRagged) leftovers(last, totals);
    }
    totals.conclude(buffers, geometry, start, share);
  }
};

}  // namespace jaxops
