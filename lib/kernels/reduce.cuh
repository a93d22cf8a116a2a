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
//   kRunDims   the dimensions that a job runs along
//   kRagged    whether the array's last pack is cut short; any other is whole or wholly outside
//   Layouts    a List of Layout<Along>, one for each way in which an operand is broadcast
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

// An array of T that sums the program's values of type V over the dimensions outside `Along`.
// Buffer `Scratch` holds its parts, one after another.
template <int Buffer, int Scratch, class T, class V, Dims Along>
struct Sum {
  using Value = V;
  static constexpr bool kSummed = true;
  static constexpr Dims kAlong = Along;

  static JAXOPS_FN V* parts(void* const* buffers) { return static_cast<V*>(buffers[Scratch]); }

  template <class Index>
  static JAXOPS_FN void store(void* const* buffers, Index offset, V total) {
    Pack<T, 1>::store(buffers[Buffer], offset, Lanes<V, 1>{total});
  }
};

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
  u64 shares;                                 // The jobs that take turns along one run.

  template <class S>
  JAXOPS_FN Index parts() const {
    return Index(shares) * grid.template size<kAll & ~kRun & ~S::kAlong>();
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

  // Where a thread's slots lie in an array, from the tile's corner. A slot outside the space reads
  // the corner itself, because a branch would make each load wait for the one before.
  template <class L>
  struct Offsets {
    Lanes<Index, Access<Spec, L::kAlong>::kGathered ? kLanes : 1> pack[kPacks];
  };

  struct Slots : Offsets<Layouts>... {
    int inside[kPacks];  // How many lanes of each pack lie in the space.
    Dims cut = ~0ull;    // Where the tile that all this describes overhangs the space.

    template <Dims Along>
    JAXOPS_FN auto& of() {
      return static_cast<Offsets<Layout<Along>>&>(*this).pack;
    }
  };

  using Values = Registers<kPacks, kLanes, Inputs..., Outputs...>;
  using Totals = Registers<kPacks, kLanes, Outputs...>;

  // A pack that feeds one element of a sum is added into its first lane.
  template <class S>
  static constexpr int kFold = Spec::kPackDims == kLast && !(S::kAlong & kLast) ? kLanes : 1;

  void* const* buffers;
  const Geometry& geometry;

  static JAXOPS_FN Index slot(int pack) { return (pack * kThreads + threadIdx.x) * kLanes; }

  template <Dims Along>
  JAXOPS_FN void place(Slots& slots, int p) const {
#pragma unroll
    for (int i = 0; i < (Access<Spec, Along>::kGathered ? kLanes : 1); ++i) {
      const Index offset = geometry.space.template offset<Along>(geometry.tile.point(slot(p) + i));
      slots.template of<Along>()[p][i] = i < slots.inside[p] ? offset : 0;
    }
  }

  // Returns the corner of a tile of the grid, and fits the slots to it. Most tiles are whole, and
  // find them already fitted.
  JAXOPS_FN Point enter(const Point& cell, Slots& slots) const {
    Point corner, room;
    Dims cut = 0;
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      corner[d] = cell[d] * geometry.tile.extent[d];
      room[d] = geometry.space.extent[d] - corner[d];
      if (room[d] < geometry.tile.extent[d]) cut |= 1ull << d;
    }
    if (cut == slots.cut) return corner;
    slots.cut = cut;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Point point = geometry.tile.point(slot(p));
      bool inside = point[0] < geometry.tile.extent[0];
#pragma unroll
      for (int d = 0; d < kRank; ++d) inside &= point[d] < room[d];
      const Index left = room[0] * geometry.space.template size<kAll & ~1ull>() - slot(p);
      slots.inside[p] = !inside ? 0 : Spec::kRagged && left < kLanes ? int(left) : kLanes;
      (place<Layouts::kAlong>(slots, p), ...);
    }
    return corner;
  }

  template <class In, bool Changing, bool WholePacks>
  JAXOPS_FN void load(const Point& corner, Slots& slots, Values& values) const {
    if (bool(In::kAlong & kRun) != Changing) return;
    using How = Access<Spec, In::kAlong>;
    const Index base = geometry.space.template offset<In::kAlong>(corner);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const auto& offsets = slots.template of<In::kAlong>()[p];
      auto& lanes = values.template of<In>()[p];
      if constexpr (How::kContiguous && WholePacks) {
        lanes = In::template load<kLanes>(buffers, base + offsets[0]);
      } else {
#pragma unroll
        for (int i = 0; i < kLanes; ++i) {
          const int along = How::kContiguous && i < slots.inside[p] ? i : 0;
          const Index offset = base + offsets[How::kGathered ? i : 0] + along;
          lanes[i] = In::template load<1>(buffers, offset)[0];
        }
      }
    }
  }

  // Loads the inputs that change along the run, or else those that do not.
  template <bool Changing>
  JAXOPS_FN void load_inputs(const Point& corner, Slots& slots, Values& values) const {
    if (Spec::kRagged && has(slots.cut, 0)) {
      (load<Inputs, Changing, false>(corner, slots, values), ...);
    } else {
      (load<Inputs, Changing, true>(corner, slots, values), ...);
    }
  }

  // Adds a pack of results to its totals, or stores it.
  template <class Out>
  JAXOPS_FN void keep(int p, Index base, Slots& slots, Values& values, Totals& totals) const {
    const auto& lanes = values.template of<Out>()[p];
    const int inside = slots.inside[p];
    if constexpr (Out::kSummed) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if ((Spec::kRagged ? i : 0) < inside)
          totals.template of<Out>()[p][i / kFold<Out>] += lanes[i];
      }
    } else {
      const Index offset = base + slots.template of<kAll>()[p][0];
      if (inside == kLanes) {
        Out::store(buffers, offset, lanes);
      } else if constexpr (Spec::kRagged) {
#pragma unroll
        for (int i = 0; i < kLanes; ++i) {
          if (i < inside) Out::store(buffers, offset + i, Lanes<typename Out::Value, 1>{lanes[i]});
        }
      }
    }
  }

  // One spare word in 32 spreads slots a power of two apart over the banks of shared memory.
  static JAXOPS_FN u32 spread(u32 slot) { return slot + slot / 32; }

  template <class V>
  static JAXOPS_FN V* shared() {
    constexpr int kSlots = kThreads * kPacks * kLanes;
    __shared__ V memory[kSlots + kSlots / 32];
    return memory;
  }

  // Adds up the slots that share an element of the sum, and writes the job's part of it.
  template <class S>
  JAXOPS_FN void conclude(const Point& cell, Index share, Totals& totals) const {
    if constexpr (S::kSummed) {
      using V = typename S::Value;
      constexpr Dims kKept = S::kAlong, kDropped = kAll & ~kKept;
      constexpr u32 kStep = kFold<S>;
      const auto& [space, tile, grid, runs, shares] = geometry;

      V* const memory = shared<V>();
      __syncthreads();
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
#pragma unroll
        for (u32 i = 0; i < kLanes / kStep; ++i) {
          memory[spread(u32(slot(p)) / kStep + i)] = totals.template of<S>()[p][i];
        }
      }
      __syncthreads();

      // A team of 2**team_bits threads, within one warp, adds the terms of each element.
      const u32 elements = tile.template size<kKept>(), terms = tile.template size<kDropped>();
      u32 team_bits = 0;
      while (team_bits < 5 && elements << (team_bits + 1) <= kThreads &&
             kStep << team_bits < terms) {
        ++team_bits;
      }
      const u32 team = 1u << team_bits, member = threadIdx.x & (team - 1);
      constexpr Dims kApart = kDropped & ~kRun;
      const Index part = share * grid.template size<kApart>() + grid.template offset<kApart>(cell);

      for (u32 round = 0; round < elements; round += kThreads >> team_bits) {
        const u32 element = round + (threadIdx.x >> team_bits);
        Point point = tile.template point<kKept>(element);
        const u32 first = tile.offset(point);
        V total = 0;
        if (element < elements) {
#pragma unroll 4
          for (u32 term = member * kStep; term < terms; term += team * kStep) {
            const u32 at = first + u32(tile.offset(tile.template point<kDropped>(term)));
            total += memory[spread(at / kStep)];
          }
        }
        for (u32 apart = team / 2; apart; apart /= 2) total += __shfl_xor_sync(~0u, total, apart);

        bool writes = member == 0 && element < elements;
#pragma unroll
        for (int d = 0; d < kRank; ++d) {
          point[d] += cell[d] * tile.extent[d];
          if (has(kKept, d)) writes &= point[d] < space.extent[d];
        }
        if (!writes) continue;
        const Index offset = space.template offset<kKept>(point);
        if (geometry.template parts<S>() == 1) {
          S::store(buffers, offset, total);
        } else {
          S::parts(buffers)[part * space.template size<kKept>() + offset] = total;
        }
      }
    }
  }

  JAXOPS_FN void visit(const Point& corner, Slots& slots, Values& values, Totals& totals) const {
    const Index base = geometry.space.offset(corner);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        Spec::body(values.template of<Inputs>()[p][i]..., values.template of<Outputs>()[p][i]...);
      }
      (keep<Outputs>(p, base, slots, values, totals), ...);
    }
  }

  JAXOPS_FN void run() const {
    const Index shares = geometry.shares, length = geometry.grid.template size<kRun>();
    Slots slots = {};
    // Neighbouring jobs take neighbouring tiles, so the blocks in flight sweep memory together.
    for (Index job = blockIdx.x; job < geometry.runs * shares; job += gridDim.x) {
      Index share = job;
      const Point start = geometry.grid.template point<kAll & ~kRun>(geometry.runs.peel(share));
      Values values;
      Totals totals = {};
      const Point corner = enter(start, slots);
      load_inputs<false>(corner, slots, values);
      if constexpr (kRun == 0) {
        visit(corner, slots, values, totals);
      } else {
#pragma unroll 1
        for (Index step = share; step < length; step += shares) {
          Point cell = geometry.grid.template point<kRun>(step);
#pragma unroll
          for (int d = 0; d < kRank; ++d) cell[d] += start[d];
          const Point corner = enter(cell, slots);
          load_inputs<true>(corner, slots, values);
          visit(corner, slots, values, totals);
        }
      }
      (conclude<Outputs>(start, share, totals), ...);
    }
  }
};

}  // namespace jaxops
