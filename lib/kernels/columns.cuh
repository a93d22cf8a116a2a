// The sum of each column over the rows of a persistent row group. rows.cuh explains the Spec.
#pragma once

#include "kernels/row_group.cuh"

namespace jaxops {

// A block's row groups meet here, for one sum after another.
template <class Spec, class... Sums>
JAXOPS_FN void* columns_of_groups(List<Sums...>) {
  using Widest = If<((sizeof(typename Sums::Value) == 8) || ...), f64, f32>;
  __shared__ Widest memory[RowGroup<Spec>::kGroups * Spec::kRowLength];
  return memory;
}

// A thread's own columns.
template <class Spec, class S>
struct ColumnTotals {
  using V = typename S::Value;
  using R = typename S::Reducer;
  using Index = typename Spec::Index;
  static constexpr int kWidth = Spec::kWidth, kVectors = Spec::kVectors;
  static constexpr u32 kGroups = RowGroup<Spec>::kGroups, kRowLength = Spec::kRowLength;

  Array<V, kWidth> vector[kVectors + 1];  // The edge is the first element of the last.

  JAXOPS_FN ColumnTotals() {
#pragma unroll
    for (auto& each : vector) each = Array<V, kWidth>::filled(R::template none<V>());
  }

  template <class Term, int N>
  JAXOPS_FN void add(int p, const Array<Term, N>& terms) {
#pragma unroll
    for (int i = 0; i < N; ++i) vector[p][i] = R::of(vector[p][i], terms[i]);
  }

  template <class Row, class Put>
  JAXOPS_FN void for_each(const Row& row, Put put) const {
#pragma unroll
    for (int k = 0; k < kVectors * kWidth; ++k) {
      const int p = k / kWidth, i = k % kWidth;
      if (row.has(0, p)) put(row.column(0, p) + i, vector[p][i]);
    }
    if (row.has_edge()) put(row.edge(), vector[kVectors][0]);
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
    if constexpr (kGroups == 1) {
      for_each(row, write);
    } else {
      V* const memory = static_cast<V*>(columns_of_groups<Spec>(typename Spec::Sums{}));
      __syncthreads();
      for_each(row, [&](u32 column, V total) {
        memory[RowGroup<Spec>::group() * kRowLength + column] = total;
      });
      __syncthreads();
      for (u32 column = threadIdx.x; column < kRowLength; column += Spec::kThreads) {
        V total = memory[column];
        for (u32 group = 1; group < kGroups; ++group)
          total = R::of(total, memory[group * kRowLength + column]);
        write(column, total);
      }
    }
  }
};

}  // namespace jaxops
