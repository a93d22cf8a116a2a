// Evaluates a mask alone, for each of its own batches, and writes a code for each cell.
//
// Its Spec has `Table`, kQueries and kKeys, and the hole
//   masked(at, is_dead, is_mixed)
#pragma once

#include "attention/visits.cuh"

namespace jaxops::attention {

template <class Spec>
struct Mask {
  void* const* buffers;
  const hardware::TensorMap* maps;

  JAXOPS_FN void run() const {
    constexpr int kDown = (Spec::kQueries - 1) / kCell + 1, kAcross = (Spec::kKeys - 1) / kCell + 1;
    const int j = blockIdx.x % kAcross, i = blockIdx.x / kAcross % kDown;
    Point at = {buffers, int(blockIdx.x / kAcross / kDown), 0,
                j * kCell + int(threadIdx.x % kCell)};
    at.is_edge = Spec::kQueries % kCell || Spec::kKeys % kCell;
    bool is_live = false, is_mixed = false;
#pragma unroll 8
    for (int row = 0; row < kCell; row += Spec::kThreads / kCell) {
      at.query = i * kCell + row + threadIdx.x / kCell;
      bool dead, mixed;
      Spec::template masked<false>(at, dead, mixed);
      is_live |= !dead, is_mixed |= mixed;
    }
    is_live = hardware::any_in_block(is_live), is_mixed = hardware::any_in_block(is_mixed);
    if (threadIdx.x != 0) return;
    *Spec::Table::address(buffers, at.batch, i, j) = kLive * is_live | kMixed * is_mixed;
  }
};

}  // namespace jaxops::attention
