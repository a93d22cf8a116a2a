// Attention's forward pass. A block keeps its queries, and streams the keys and values past them.
//
// Beyond what block.cuh lists, its Spec has
//   Q, K, V, O           matrices
//   Remainder            what rounding takes from O, or Absent
//   Most, Total          each query's greatest score, and the sum of its shifted exponentials
//   kScale               a positive factor that the Plain form of `score` leaves out
//   kEmptyIsNan          whether a query with no key gives NaN, or zeros
//   score(at, product, score)
//   weight_and_term(at, exponential, weight, term of the total)
#pragma once

#include "attention/block.cuh"

namespace jaxops::attention {

template <class Spec>
struct Forward {
  using Block = attention::Block<Spec, false>;
  using Scores = typename Block::Scores;
  using Kept = Tiles<typename Spec::Q, Absent, Block::kRows>;
  using Streamed = Tiles<typename Spec::K, typename Spec::V, Spec::kTile>;
  using Sums = Fragment<Spec, Spec::V::kPadded>;

  void* const* buffers;
  const hardware::TensorMap* maps;
  const Block block{buffers};
  const int batch = blockIdx.x / Block::kDown;
  const Products<Spec> products{};
  OnlineSoftmax<Spec> softmax{};
  Sums sums{};

  JAXOPS_FN void run() {
    Pipeline<Spec, Kept::kBytes, Streamed::kBytes> pipeline(buffers, maps);
    const Kept kept(pipeline.kept);
    pipeline.keep([&](Copier<Spec>& copier) { kept.fetch(copier, batch, block.top); });
    const auto fetch = [&](Copier<Spec>& copier, Stage stage, int step) {
      Streamed(stage.tiles).fetch(copier, batch, step * Spec::kTile);
    };
    // The live tiles, and then the dead ones if a row starves.
#pragma unroll 1
    for (bool visits_dead = false;; visits_dead = true) {
      const auto code = [&](int step) {
        return block.code(batch, step * Spec::kTile) ^ kLive * visits_dead;
      };
      auto stream = pipeline.stream(visits<Spec>(0, Block::kAcross, code), fetch);
      pipeline.await_kept();
#pragma unroll 1
      for (; stream.await(); stream.release()) {
        const int left = stream.visit.step * Spec::kTile;
        Block::is_plain(stream.visit, left) ? take<true>(kept, stream, left)
                                            : take<false>(kept, stream, left);
      }
      if (!Spec::kMayStarve || visits_dead || !some_row_starves()) break;
    }
    finish();
  }

 private:
  template <bool Plain, class Stream>
  JAXOPS_FN void take(Kept kept, Stream& stream, int left) {
    const Streamed tiles(stream.stage().tiles);
    Scores x;
    products.multiply(x, kept.first, tiles.first);
    stream.meanwhile();
    products.template await_but<0>(x);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      Spec::template score<Plain>(block.template point<Plain>(batch, left, i), x[i], x[i]);
      if (!Plain && !Block::has_column(left, i)) x[i] = Spec::kHasSoftmax ? -infinity<f32>() : 0;
    }
    if constexpr (Spec::kHasSoftmax) {
      softmax.exponentiate(x, Plain ? Spec::kScale : 1, sums);
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        f32 term;
        Spec::template weight_and_term<Plain>(block.template point<Plain>(batch, left, i), x[i],
                                              x[i], term);
        if (!Plain && !Block::has_column(left, i)) x[i] = term = 0;
        softmax.total[Scores::row(i)] += term;
      }
    }
    Weights<Spec, Spec::kTile> weights(x);
    products.accumulate(sums, weights, tiles.second);
    products.template await_but<0>(sums, weights);
  }

  JAXOPS_FN bool some_row_starves() const {
    bool does = false;
#pragma unroll
    for (int r = 0; r < Block::kOwnRows; ++r) does |= starves<Spec>(softmax.most[r]);
    return hardware::any_in_block(does);
  }

  JAXOPS_FN void finish() {
    if constexpr (Spec::kHasSoftmax) {
      f32 inverse[Block::kOwnRows];
#pragma unroll
      for (int r = 0; r < Block::kOwnRows; ++r) {
        const f32 total = sum_in_quad(softmax.total[r]);
        inverse[r] = total == 0 && !Spec::kEmptyIsNan ? 0 : hardware::divide(1, total);
        if (lane() % 4 == 0 && block.has_row(r)) {
          Spec::Most::store(block.row(batch, r), softmax.most[r]);
          Spec::Total::store(block.row(batch, r), total);
        }
      }
#pragma unroll
      for (int i = 0; i < Sums::kSize; ++i) sums[i] *= inverse[Sums::row(i)];
    }
    sums.template store<typename Spec::O>(buffers, batch, block.top);
    if constexpr (kPresent<typename Spec::Remainder>) {
#pragma unroll
      for (int i = 0; i < Sums::kSize; ++i) sums[i] -= convert<typename Spec::O::Element>(sums[i]);
      sums.template store<typename Spec::Remainder>(buffers, batch, block.top);
    }
  }
};

}  // namespace jaxops::attention
