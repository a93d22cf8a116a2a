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
  using Slots = typename Geometry::Slots;
  static constexpr int kLanes = Spec::kLanes, kPacks = Spec::kPacks;
  static constexpr Dims kAll = Geometry::kAll, kGrid = Spec::kGridDims, kRun = Spec::kRunDims;

  using Values = Registers<kPacks, kLanes, Inputs...>;
  using Results = Registers<1, kLanes, Outputs...>;
  using Sums = Totals<Spec>;

  template <class In>
  static constexpr bool kStaged = Spec::kStaged && In::kAlong == kAll && In::kInMemory;

  void* const* buffers;
  const Geometry& geometry;

  // Loads an input if it changes along the run, or else if it does not.
  template <class In, bool Changing>
  JAXOPS_FN void load(const Point& corner, Slots& slots, Values& values) const {
    if (bool(In::kAlong & kRun) != Changing || kStaged<In>) return;
    using How = Access<Spec, In::kAlong>;
    const Index base = geometry.space.template offset<In::kAlong>(corner);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const auto& offsets = slots.template of<In::kAlong>()[p];
      auto& lanes = values.template of<In>()[p];
      if (p && How::kShared) {
        lanes = values.template of<In>()[0];
      } else if constexpr (How::kContiguous) {
        lanes = In::template load<kLanes>(buffers, base + offsets[0]);
      } else {
#pragma unroll
        for (int i = 0; i < kLanes; ++i) {
          lanes[i] = In::template load<1>(buffers, base + offsets[How::kGathered ? i : 0])[0];
        }
      }
    }
  }

  // A thread's own place for a pack, on one of two sides. No other thread touches it.
  template <class In>
  static JAXOPS_FN void* staging(u32 side, int p) {
    __shared__ typename Pack<typename In::Element, kLanes>::Words memory[2][kPacks][kThreads];
    return &memory[side][p][threadIdx.x];
  }

  template <class In>
  JAXOPS_FN void stage(const Point& corner, u32 side, Slots& slots) const {
    if constexpr (kStaged<In>) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        const Index offset = geometry.space.offset(corner) + slots.template of<kAll>()[p][0];
        In::template copy<kLanes>(staging<In>(side, p), buffers, offset);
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
  JAXOPS_FN void keep(int p, Index base, Slots& slots, Results& results, Sums& totals) const {
    const auto& lanes = results.template of<Out>()[0];
    if constexpr (Out::kSummed) {
      totals.template add<Out>(p, slots.inside[p], lanes);
    } else if (slots.inside[p]) {
      Out::store(buffers, base + slots.template of<kAll>()[p][0], lanes);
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

  // The elements after the last whole pack of a ragged space, by the thread whose slots they fill.
  JAXOPS_FN void leftovers(Sums& totals) const {
    const Index size = geometry.space.size(), packed = size / kLanes * kLanes;
    const Index first = packed % geometry.tile.size(), layer = geometry.slot(1) - geometry.slot(0);
    if (first % layer != geometry.slot(0)) return;
#pragma unroll 1
    for (Index at = packed; at < size; ++at) {
      const Point point = geometry.space.point(at);
      Haste unused;
      Registers<1, 1, Outputs...> results;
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

  JAXOPS_FN void visit(const Point& corner, u32 side, Slots& slots, Values& values,
                       Sums& totals) const {
    const Index base = geometry.space.offset(corner);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      (unstage<Inputs>(side, p, values), ...);
      Results results;
      evaluate<Spec>(p, values, results);
      (keep<Outputs>(p, base, slots, results, totals), ...);
    }
  }

  // Visits a job's share of the run from the cell `start`.
  JAXOPS_FN void walk(const Point& start, Index share, Slots& slots, Values& values,
                      Sums& totals) const {
    const Index shares = geometry.shares, length = geometry.grid.template size<kRun>();
    Point corner = geometry.corner_along_run(start, share);
    bool staged = false;
    u32 side = 0;
#pragma unroll 1
    for (Index step = share; step < length; step += shares, side ^= 1) {
      geometry.fit(corner, slots);
      (load<Inputs, true>(corner, slots, values), ...);
      const Point next = geometry.corner_along_run(start, step + shares);
      if constexpr (Spec::kStaged) {
        if (!staged) (stage<Inputs>(corner, side, slots), ...);
        hardware::commit_copies();
        // A tile that the slots do not fit is staged only when its turn comes.
        staged = step + shares < length && geometry.cut_at(next) == slots.cut;
        if (staged) (stage<Inputs>(next, side ^ 1, slots), ...);
        hardware::commit_copies();
        hardware::await_all_but_last_copies();
      }
      visit(corner, side, slots, values, totals);
      corner = next;
    }
  }

  JAXOPS_FN void run() const {
    Slots slots = {};
    // Neighbouring jobs take neighbouring tiles, so the blocks in flight sweep memory together.
    for (Index job = blockIdx.x; job < geometry.runs * Index(geometry.shares); job += gridDim.x) {
      Index share = job;
      const Point start = geometry.grid.template point<kGrid & ~kRun>(geometry.runs.peel(share));
      const Point corner = geometry.corner_of(start);
      Values values;
      Sums totals;
      geometry.fit(corner, slots);
      (load<Inputs, false>(corner, slots, values), ...);
      if constexpr (kRun == 0) {
        visit(corner, 0, slots, values, totals);
      } else {
        walk(start, share, slots, values, totals);
      }
      if (Spec::kRagged && has(slots.cut, 0)) leftovers(totals);
      totals.conclude(buffers, geometry, start, corner, share);
    }
  }
};

}  // namespace jaxops
