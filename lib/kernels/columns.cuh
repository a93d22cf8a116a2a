// The sum of each column over the rows that a team walks along. rows.cuh explains the Spec.
#pragma once

#include "kernels/team.cuh"

namespace jaxops {

// A block's teams meet here, for one sum after another.
template <class Spec, class... Sums>
JAXOPS_FN void* columns_of_teams(List<Sums...>) {
  using Widest = If<((sizeof(typename Sums::Value) == 8) || ...), f64, f32>;
  __shared__ Widest memory[Team<Spec>::kTeams * Spec::kWidth];
  return memory;
}

// A thread's own columns.
template <class Spec, class S>
struct ColumnTotals {
  using V = typename S::Value;
  using R = typename S::Reducer;
  using Index = typename Spec::Index;
  static constexpr int kLanes = Spec::kLanes, kPacks = Spec::kPacks;
  static constexpr u32 kTeams = Team<Spec>::kTeams, kWidth = Spec::kWidth;

  Lanes<V, kLanes> pack[kPacks + 1];  // The edge is the first lane of the last.

  JAXOPS_FN ColumnTotals() {
#pragma unroll
    for (auto& each : pack) each = Lanes<V, kLanes>::filled(R::template none<V>());
  }

  template <class Term, int N>
  JAXOPS_FN void add(int p, const Lanes<Term, N>& terms) {
#pragma unroll
    for (int i = 0; i < N; ++i) pack[p][i] = R::of(pack[p][i], terms[i]);
  }

  template <class Row, class Put>
  JAXOPS_FN void for_each(const Row& row, Put put) const {
#pragma unroll
    for (int k = 0; k < kPacks * kLanes; ++k) {
      const int p = k / kLanes, i = k % kLanes;
      if (row.has(0, p)) put(row.column(0, p) + i, pack[p][i]);
    }
    if (row.has_edge()) put(row.edge(), pack[kPacks][0]);
  }

  // Writes the block's part of the sum, whose columns start at `first`.
  template <class Array, class Geometry, class Row>
  JAXOPS_FN void conclude(Array sum, const Geometry& geometry, const Row& row, Index first,
                          Index share) const {
    const auto write = [&](u32 column, V total) {
      total = R::of(R::template start<V>(), total);
      if (geometry.shares == 1) return sum.store(first + column, total);
      sum.parts[share * geometry.space.template size<S::kAlong>() + first + column] = total;
    };
    if constexpr (kTeams == 1) {
      for_each(row, write);
    } else {
      V* const memory = static_cast<V*>(columns_of_teams<Spec>(typename Spec::Sums{}));
      __syncthreads();
      for_each(row,
               [&](u32 column, V total) { memory[Team<Spec>::team() * kWidth + column] = total; });
      __syncthreads();
      for (u32 column = threadIdx.x; column < kWidth; column += Spec::kThreads) {
        V total = memory[column];
        for (u32 team = 1; team < kTeams; ++team)
          total = R::of(total, memory[team * kWidth + column]);
        write(column, total);
      }
    }
  }
};

}  // namespace jaxops
