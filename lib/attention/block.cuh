// Where a block's scores lie. Python describes each kernel by a `Spec` with these members:
//   Element                 the type in which the products take their operands
//   kQueries, kKeys         the lengths
//   kBatches                how many there are
//   kThreads, kSlabs        a warp keeps kSlabs times 16 rows
//   kTile                   the rows of a streamed tile
//   kWarpgroups             whether products are wgmma
//   kCopiesInBulk           whether the copy engine fetches the tiles
//   kHasSoftmax             without one, the scores are the weights
//   Table, kDead, kMayStarve   see visits.cuh and softmax.cuh
// and with arrays and holes, which forward.cuh and backward.cuh list. A hole is a function of one
// score. It has a second form, Plain, for a tile in which nothing is masked.
#pragma once

#include "attention/pipeline.cuh"
#include "attention/products.cuh"
#include "attention/softmax.cuh"

namespace jaxops::attention {

// Its rows are queries and its columns keys, or the other way if it is Transposed.
template <class Spec, bool Transposed>
struct Block {
  using Scores = Fragment<Spec, Spec::kTile>;
  static constexpr int kRows = Spec::kThreads / 2 * Spec::kSlabs, kOwnRows = 2 * Spec::kSlabs;
  static constexpr int kHeight = Transposed ? Spec::kKeys : Spec::kQueries;
  static constexpr int kWidth = Transposed ? Spec::kQueries : Spec::kKeys;
  static constexpr int kDown = (kHeight - 1) / kRows + 1, kAcross = (kWidth - 1) / Spec::kTile + 1;

  void* const* buffers;
  // Under a causal mask the last queries and the first keys have the most work, and so go first.
  int top = (Transposed ? blockIdx.x % kDown : kDown - 1 - blockIdx.x % kDown) * kRows;

  JAXOPS_FN bool has_row(int r) const { return top + row_of<Spec>(r) < kHeight; }

  static JAXOPS_FN bool has_column(int left, int i) {
    return kWidth % Spec::kTile == 0 || left + Scores::column(i) + i % 2 < kWidth;
  }

  // The start of the thread's rth row. One beyond the last stands for the last.
  JAXOPS_FN Point row(int batch, int r) const {
    const int n = kHeight % kRows == 0 || has_row(r) ? top + row_of<Spec>(r) : kHeight - 1;
    return {buffers, batch, Transposed ? 0 : n, Transposed ? n : 0};
  }

  // Element i of the tile that starts at column `left`.
  template <bool Plain>
  JAXOPS_FN Point point(int batch, int left, int i) const {
    Point at = row(batch, Scores::row(i));
    (Transposed ? at.query : at.key) = left + Scores::column(i);
    (Transposed ? at.next_query : at.next_key) = i % 2;
    at.pairs_keys = !Transposed, at.is_edge = !Plain && kWidth % Spec::kTile;
    return at;
  }

  JAXOPS_FN u32 code(int batch, int left) const {
    if constexpr (!kPresent<typename Spec::Table>) {
      return kLive;
    } else if constexpr (Transposed) {
      return code_of<Spec, Spec::kTile, kRows>(buffers, batch, left, top);
    } else {
      return code_of<Spec, kRows, Spec::kTile>(buffers, batch, top, left);
    }
  }

  static JAXOPS_FN bool is_plain(Visit visit, int left) {
    const bool is_edge = kWidth % Spec::kTile && left + Spec::kTile > kWidth;
    return kWidth >= Spec::kTile && !is_edge && !visit.is_mixed;
  }
};

}  // namespace jaxops::attention
