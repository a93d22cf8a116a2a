// The kernel for programs with sums, over any dimensions, in an order that the shapes alone fix.
//
// The index space is cut into tiles, boxes that a block holds in its registers: each lane of each
// thread owns one slot of the tile. A block takes a job, a run of tiles that differ only along
// dimensions that every sum drops. So each slot feeds the same output throughout the job, and adds
// into a register, while inputs that are broadcast along the run are loaded once. At the end of
// the job the block adds the slots that share an output, in shared memory. Where several jobs feed
// one output, each writes a part, and Finish adds the parts.
//
// Besides the members in operand.cuh, its Spec has:
//   kTileDims  the dimensions along which the tile is longer than 1
//   kGridDims  those along which there is more than one tile
//   kRunDims   the dimensions that a job runs along
//   kRagged    whether the space ends with less than a pack; its tiles then span all but dimension
//   0 kStacked   whether a thread's packs lie above one another, in equal layers of the tile along
//   a
//              dimension that every sum drops: they then share their totals
//   kStaged    whether the next tile of each full-size input is copied to shared memory meanwhile
//   Layouts    a List of Layout<Along>, one for each way in which an operand is broadcast
#pragma once

#include "kernels/operand.cuh"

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

template <Dims Along>
struct Layout {
  static constexpr Dims kAlong = Along;
};

template <class Spec>
struct Tiling {
  using Index = typename Spec::Index;
  static constexpr Dims kAll = kFirstDims<Spec::kRank>, kRun = Spec::kRunDims;

  Box<Index, Spec::kRank> space, tile, grid;  // `grid` counts the tiles along each dimension.
  Divisor<Index> runs;                        // The grid's size without the run dimensions.
  u64 layer;                                  // The slots from one of a thread's packs to the next.
  u64 shares;                                 // The jobs that take turns along one run.

  template <class S>
  JAXOPS_FN Index parts() const {
    return Index(shares) * grid.template size<Spec::kGridDims & ~kRun & ~S::kAlong>();
  }
};

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Outputs,
          class = typename Spec::Layouts>
struct Reduce;

template <class Spec, class... Inputs, class... Outputs, class... Layouts>
struct Reduce<Spec, List<Inputs...>, List<Outputs...>, List<Layouts...>> {
  using Geometry = Tiling<Spec>;
  using Index = typename Spec::Index;
  using Point = Lanes<Index, Spec::kRank>;
  static constexpr int kRank = Spec::kRank, kLanes = Spec::kLanes, kPacks = Spec::kPacks;
  static constexpr Dims kAll = Geometry::kAll, kRun = Geometry::kRun, kLast = 1ull << (kRank - 1);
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

  using Values = Registers<kPacks, kLanes, Inputs...>;
  using Results = Registers<1, kLanes, Outputs...>;
  static constexpr int kTotalPacks = Spec::kStacked ? 1 : kPacks;
  using Totals = Registers<kTotalPacks, kLanes, Outputs...>;

  // A pack that feeds one element of a sum is added into its first lane.
  template <class S>
  static constexpr int kFold = Spec::kPackDims == kLast && !(S::kAlong & kLast) ? kLanes : 1;

  template <class In>
  static constexpr bool kStaged = Spec::kStaged && In::kAlong == kAll && In::kInMemory;

  void* const* buffers;
  const Geometry& geometry;

  JAXOPS_FN Index slot(int pack) const {
    return pack * (Spec::kStacked ? Index(geometry.layer) : kThreads * kLanes) +
           threadIdx.x * kLanes;
  }

  template <Dims Along>
  JAXOPS_FN void place(const Point& corner, Slots& slots, int p) const {
    // The last tile of a ragged space may not hold one whole pack, but the array's start does.
    const bool last = Spec::kRagged && has(slots.cut, 0);
    const Index spare = last ? -geometry.space.template offset<Along>(corner) : 0;
#pragma unroll
    for (int i = 0; i < (Access<Spec, Along>::kGathered ? kLanes : 1); ++i) {
      const Index offset =
          geometry.space.template offset<Along>(geometry.tile.template point<kTile>(slot(p) + i));
      slots.template of<Along>()[p][i] = slots.inside[p] ? offset : spare;
    }
  }

  JAXOPS_FN Point corner_of(Point cell) const {
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      if (has(kTile, d)) cell[d] *= geometry.tile.extent[d];
    }
    return cell;
  }

  JAXOPS_FN Dims cut_at(const Point& corner) const {
    Dims cut = 0;
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      const bool overhangs = geometry.space.extent[d] - corner[d] < geometry.tile.extent[d];
      if (has(kOverhung, d) && overhangs) cut |= 1ull << d;
    }
    return cut;
  }

  // Fits the slots to a tile. Most tiles are whole, and find them already fitted.
  JAXOPS_FN void fit(const Point& corner, Slots& slots) const {
    const Dims cut = cut_at(corner);
    if (cut == slots.cut) return;
    slots.cut = cut;
    Point room;
#pragma unroll
    for (int d = 0; d < kRank; ++d) room[d] = geometry.space.extent[d] - corner[d];
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Point point = geometry.tile.template point<kTile>(slot(p));
      bool inside = Spec::kStacked ? slot(0) < Index(geometry.layer)
                                   : slot(p) < geometry.tile.template size<kTile>();
#pragma unroll
      for (int d = 0; d < kRank; ++d) inside &= !has(kOverhung, d) || point[d] < room[d];
      const Index left = room[0] * geometry.space.template size<kAll & ~1ull>() - slot(p);
      slots.inside[p] = inside && (!Spec::kRagged || left >= kLanes);
      (place<Layouts::kAlong>(corner, slots, p), ...);
    }
  }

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

  // Adds a pack of results to its totals, or stores it.
  template <class Out>
  JAXOPS_FN void keep(int p, Index base, Slots& slots, Results& results, Totals& totals) const {
    const auto& lanes = results.template of<Out>()[0];
    if constexpr (Out::kSummed) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        auto& total = totals.template of<Out>()[p % kTotalPacks][i / kFold<Out>];
        total = select(slots.inside[p], total + lanes[i], total);
      }
    } else if (slots.inside[p]) {
      Out::store(buffers, base + slots.template of<kAll>()[p][0], lanes);
    }
  }

  // The same for one element. Registers cannot be indexed, so every total is compared with its
  // place.
  template <class Out>
  JAXOPS_FN void keep_one(Index at, int pack, int lane, typename Out::Value value,
                          Totals& totals) const {
    if constexpr (Out::kSummed) {
#pragma unroll
      for (int k = 0; k < kTotalPacks * kLanes; ++k) {
        const bool own = k == pack % kTotalPacks * kLanes + lane / kFold<Out>;
        totals.template of<Out>()[k / kLanes][k % kLanes] += own ? value : 0;
      }
    } else {
      Out::store(buffers, at, Lanes<typename Out::Value, 1>{value});
    }
  }

  // The elements after the last whole pack of a ragged space, by the thread whose slots they fill.
  JAXOPS_FN void leftovers(Totals& totals) const {
    const Index size = geometry.space.size(), packed = size / kLanes * kLanes;
    const Index first = packed % geometry.tile.size(), layer = slot(1) - slot(0);
    if (first % layer != slot(0)) return;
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

  // One spare word in 32 spreads slots a power of two apart over the banks of shared memory.
  static JAXOPS_FN u32 spread(u32 slot) { return slot + slot / 32; }

  template <class V>
  static JAXOPS_FN V* shared() {
    constexpr int kSlots = kThreads * kTotalPacks * kLanes;
    __shared__ V memory[kSlots + kSlots / 32];
    return memory;
  }

  // Adds up the slots in shared memory that feed each element, and writes the job's part of the
  // sum.
  template <class S>
  static JAXOPS_FN void add_slots(const Geometry& geometry, S sum, Point cell, Point corner,
                                  Index share) {
    using V = typename S::Value;
    constexpr Dims kKept = S::kAlong, kDropped = kTile & ~kKept;
    constexpr u32 kStep = kFold<S>;
    const auto& [space, tile, grid, runs, layer, shares] = geometry;
    const V* const memory = shared<V>();

    // A team of 2**team_bits threads, within one warp, adds the terms of each element.
    const u32 elements = tile.template size<kKept & kTile>();
    const u32 terms = u32(tile.template size<kDropped>()) / (kPacks / kTotalPacks);
    u32 team_bits = 0;
    while (team_bits < 5 && elements << (team_bits + 1) <= kThreads && kStep << team_bits < terms) {
      ++team_bits;
    }
    const u32 team = 1u << team_bits, member = threadIdx.x & (team - 1);
    constexpr Dims kApart = kGrid & ~kKept & ~kRun;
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
        if (has(kKept & kOverhung, d)) writes &= point[d] < space.extent[d];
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
  JAXOPS_FN void write(S sum, Point cell, Point corner, Index share) const {
    for_one_of<sizeof...(Outputs)>(
        [=, &geometry = geometry] { add_slots(geometry, sum, cell, corner, share); });
  }

  template <class Out>
  JAXOPS_FN void conclude(Point cell, Point corner, Index share, Totals& totals) const {
    if constexpr (Out::kSummed) {
      __syncthreads();
#pragma unroll
      for (int p = 0; p < kTotalPacks; ++p) {
#pragma unroll
        for (u32 i = 0; i < kLanes / kFold<Out>; ++i) {
          const u32 at = spread(u32(slot(p)) / kFold<Out> + i);
          shared<typename Out::Value>()[at] = totals.template of<Out>()[p][i];
        }
      }
      __syncthreads();
      write(Out::in(buffers), cell, corner, share);
    }
  }

  JAXOPS_FN void visit(const Point& corner, u32 side, Slots& slots, Values& values,
                       Totals& totals) const {
    const Index base = geometry.space.offset(corner);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      (unstage<Inputs>(side, p, values), ...);
      Results results;
      evaluate<Spec>(p, values, results);
      (keep<Outputs>(p, base, slots, results, totals), ...);
    }
  }

  JAXOPS_FN Point corner_along_run(const Point& start, Index step) const {
    Point cell = geometry.grid.template point<kRun>(step);
#pragma unroll
    for (int d = 0; d < kRank; ++d) cell[d] += start[d];
    return corner_of(cell);
  }

  // Visits a job's share of the run from the cell `start`.
  JAXOPS_FN void walk(const Point& start, Index share, Slots& slots, Values& values,
                      Totals& totals) const {
    const Index shares = geometry.shares, length = geometry.grid.template size<kRun>();
    Point corner = corner_along_run(start, share);
    bool staged = false;
    u32 side = 0;
#pragma unroll 1
    for (Index step = share; step < length; step += shares, side ^= 1) {
      fit(corner, slots);
      (load<Inputs, true>(corner, slots, values), ...);
      const Point next = corner_along_run(start, step + shares);
      if constexpr (Spec::kStaged) {
        if (!staged) (stage<Inputs>(corner, side, slots), ...);
        hardware::commit_copies();
        // A tile that the slots do not fit is staged only when its turn comes.
        staged = step + shares < length && cut_at(next) == slots.cut;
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
      const Point corner = corner_of(start);
      Values values;
      Totals totals = {};
      fit(corner, slots);
      (load<Inputs, false>(corner, slots, values), ...);
      if constexpr (kRun == 0) {
        visit(corner, 0, slots, values, totals);
      } else {
        walk(start, share, slots, values, totals);
      }
      if (Spec::kRagged && has(slots.cut, 0)) leftovers(totals);
      (conclude<Outputs>(start, corner, share, totals), ...);
    }
  }
};

}  // namespace jaxops
