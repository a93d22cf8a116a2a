// The kernel for programs with sums, over any dimensions, in an order that the shapes alone fix.
// tiling.cuh explains tiles, slots and jobs. Within a job each slot adds into a register, and
// inputs that are broadcast along the run are loaded once.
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
  static constexpr int kLanes = Spec::kLanes, kPacks = Spec::kPacks;
  static constexpr int kTogether = kLanes < 4 ? 4 / kLanes : 1;  // The packs of one evaluation.
  static constexpr Dims kAll = Box<Spec>::kAll, kRun = Spec::kRunDims;

  using Values = Arguments<Spec, Inputs...>;
  using Outcome = Results<kPacks, kLanes, Outputs...>;
  using Sums = Totals<Spec>;

  template <class In>
  static constexpr bool kStaged = Spec::kStaged && In::kAlong == kAll && In::kInMemory;

  void* const* buffers;
  const Geometry& geometry;

  // Loads an input if it changes along the run, or else if it does not.
  template <class In, bool Changing>
  JAXOPS_FN void load(const Point& corner, Values& values) const {
    if ((!kRun || In::kAlong & kRun) != Changing || kStaged<In>) return;
    using How = Access<Spec, In::kAlong>;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const auto offset = [&](int i) { return geometry.template offset<In::kAlong>(corner, i); };
      const Index rise = geometry.template distance<In::kAlong>(geometry.substitute(corner, p));
      auto& lanes = values.template of<In>()[p];
      if (p && !(In::kAlong & Spec::kStackDims)) {
        lanes = values.template of<In>()[0];
      } else if constexpr (How::kContiguous) {
        lanes = In::template load<kLanes>(buffers, offset(0), rise);
      } else {
#pragma unroll
        for (int i = 0; i < kLanes; ++i) {
          lanes[i] = In::template load<1>(buffers, offset(How::kGathered ? i : 0), rise)[0];
        }
      }
    }
  }

  // A thread's own place for a pack, on one of two sides. No other thread touches it.
  template <class In>
  static JAXOPS_FN void* staging(u32 side, int p) {
    using Words = typename Pack<typename In::Element, kLanes>::Words;
    __shared__ Words memory[2][kPacks][Spec::kThreads];
    return &memory[side][p][threadIdx.x];
  }

  template <class In>
  JAXOPS_FN void stage(const Point& corner, u32 side) const {
    if constexpr (kStaged<In>) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        const Index rise = geometry.distance(geometry.substitute(corner, p));
        In::template copy<kLanes>(staging<In>(side, p), buffers, geometry.offset(corner), rise);
      }
    }
  }

  template <class In>
  JAXOPS_FN void unstage(u32 side, int p, Values& values) const {
    if constexpr (kStaged<In>) {
      values.template of<In>()[p] =
          Pack<typename In::Element, kLanes>::load(staging<In>(side, p), 0u);
    }
  }

  template <class Out>
  JAXOPS_FN void keep(const Point& corner, int p, bool inside, Outcome& results,
                      Sums& totals) const {
    const auto& lanes = results.template of<Out>()[p];
    if constexpr (Out::kSummed) {
      totals.template add<Out>(p, inside, lanes);
    } else if (inside) {
      Out::store(buffers, geometry.offset(corner), lanes, geometry.distance(p));
    }
  }

  template <class Out>
  JAXOPS_FN void keep_one(Index at, int p, int lane, typename Out::Value value,
                          Sums& totals) const {
    if constexpr (Out::kSummed) {
      totals.template add_one<Out>(p, lane, value);
    } else {
      Out::store(buffers, at, Lanes<typename Out::Value, 1>{value});
    }
  }

  // The elements after the last whole pack of a ragged space, by the thread in whose seat they lie,
  // if they are in the tile at `corner`.
  JAXOPS_FN void leftovers(const Point& corner, Sums& totals) const {
    const Index size = geometry.space.size(), packed = size / kLanes * kLanes;
    const Index first = packed - geometry.space.offset(corner), layer = geometry.layer.size();
    if (first >= geometry.tile.size() || first % layer != threadIdx.x * kLanes) return;
#pragma unroll 1
    for (Index at = packed; at < size; ++at) {
      const Point point = geometry.space.point(at);
      Haste unused;
      Results<1, 1, Outputs...> results;
      Spec::template body<false>(
          unused,
          Inputs::template load<1>(buffers,
                                   geometry.space.template offset<Inputs::kAlong>(point))[0]...,
          results.template of<Outputs>()[0][0]...);
      (keep_one<Outputs>(at, first / layer, at - packed, results.template of<Outputs>()[0][0],
                         totals),
       ...);
    }
  }

  // The program runs on a few packs at a time, of which the first is inside the space.
  JAXOPS_FN void visit(const Point& corner, u32 side, Values& values, Sums& totals) const {
    (load<Inputs, true>(corner, values), ...);
    if constexpr (Spec::kStaged) {
      hardware::await_all_but_last_copies();
    } else if constexpr (kPacks > 1) {
      hardware::issue_loads();
    }
#pragma unroll
    for (int first = 0; first < kPacks; first += kTogether) {
      if (!geometry.is_inside(corner, first, 0)) break;
      const int end = minimum(first + kTogether, kPacks);
#pragma unroll
      for (int p = first; p < end; ++p) (unstage<Inputs>(side, p, values), ...);
      Outcome results;
      evaluate<Spec>(first, end, values, results);
#pragma unroll
      for (int p = first; p < end; ++p) {
        (keep<Outputs>(corner, p, geometry.is_inside(corner, p, first), results, totals), ...);
      }
    }
  }

  JAXOPS_FN void stage(const Point& corner, u32 side, bool wanted) const {
    if constexpr (Spec::kStaged) {
      if (wanted && geometry.is_inside(corner, 0)) (stage<Inputs>(corner, side), ...);
      hardware::commit_copies();
    }
  }

  // Visits a job's share of the run from the cell `start`, and returns the corner of its last tile.
  JAXOPS_FN Point walk(const Point& start, Index share, Values& values, Sums& totals) const {
    const Index shares = geometry.shares, length = geometry.grid.template size<kRun>();
    Point corner = geometry.corner_along_run(start, share);
    stage(corner, 0, true);
    u32 side = 0;
#pragma unroll 1
    for (Index step = share + shares;; step += shares, side ^= 1) {
      const Point next = geometry.corner_along_run(start, step);
      stage(next, side ^ 1, step < length);
      if (geometry.is_inside(corner, 0)) visit(corner, side, values, totals);
      if (!kRun || step >= length) return corner;
      corner = next;
    }
  }

  // Neighbouring blocks take neighbouring tiles, so the blocks in flight sweep memory together.
  JAXOPS_FN void run() const {
    Index share = blockIdx.x;
    const Index run = kRun ? geometry.runs.peel(share) : share;
    const Point start = geometry.grid.template point<Spec::kGridDims & ~kRun>(run);
    if (!kRun) share = 0;
    Sums totals;
    if (geometry.is_seated()) {
      const Point corner = geometry.corner_of(start);
      Values values = {};
      if (kRun && geometry.is_inside(corner, 0)) (load<Inputs, false>(corner, values), ...);
      const Point last = walk(start, share, values, totals);
      if (Spec::kRagged) leftovers(last, totals);
    }
    totals.conclude(buffers, geometry, start, share);
  }
};

}  // namespace jaxops
