// Attention's backward pass. Each of its kernels works the weights out again, and sums gradients
// for what it keeps, so nothing is atomic:
//
//   kKeeps     keeps            streams         sums
//   kQueries   Q, DO            K, V            DQ. It also saves the statistics, so it runs first
//   kKeys      K, V             Q, DO           DK, DV, over the kCopies batches that share them
//   kPairs     a tile of both   kCopies batches  the gradient of a bias that those share
//
// Beyond what block.cuh and forward.cuh list, its Spec has
//   DO, DQ, DK, DV, DTotal   cotangents and gradients, any of which but the first may be Absent
//   Saved                    each query's Statistics
//   Terms                    a List of the other gradients' arrays: one number for each kept row,
//   or
//                            for each pair
//   kParts                   how many blocks share the steps. Each writes its own sums
//   kScale                   a factor that `gradient` leaves out of the product's gradient
//   weight(at, product, most, log2_total, weight)
//   gradient(at, product, most, log2_total, mean, weight's gradient, product's gradient, terms)
#pragma once

#include "attention/block.cuh"
#include "attention/statistics.cuh"

namespace jaxops::attention {

enum class Keeps { kQueries, kKeys, kPairs };

template <class Spec, class Terms = typename Spec::Terms>
struct Backward;

template <class Spec, class... Terms>
struct Backward<Spec, List<Terms...>> {
  static constexpr bool kByKeys = Keeps(Spec::kKeeps) == Keeps::kKeys;
  static constexpr bool kByPairs = Keeps(Spec::kKeeps) == Keeps::kPairs;
  static constexpr bool kByQueries = !kByKeys && !kByPairs;
  static constexpr int kTerms = sizeof...(Terms);

  using Block = attention::Block<Spec, kByKeys>;
  using Scores = typename Block::Scores;
  using First = If<kByKeys, typename Spec::DK, typename Spec::DQ>;  // The gradient of what is kept.
  using Second = typename Spec::DV;
  // DV alone needs no gradient of the weights.
  static constexpr bool kHasGradient = kPresent<First> || kTerms;
  using V = If<kHasGradient, typename Spec::V, Absent>;
  using Kept = If<kByKeys, Tiles<typename Spec::K, V, Block::kRows>,
                  Tiles<typename Spec::Q, typename Spec::DO, Block::kRows>>;
  using Streamed = If<kByKeys, Tiles<typename Spec::Q, typename Spec::DO, Spec::kTile>,
                      Tiles<typename Spec::K, typename Spec::V, Spec::kTile>>;

  static constexpr int kKeptBytes = kByPairs ? 0 : Kept::kBytes;
  static constexpr int kOtherBytes = kByKeys && Spec::kHasSoftmax ? 16 * Spec::kTile : 0;
  static constexpr int kTiles = kByPairs ? 1 : Block::kAcross;  // Of one batch, for one block.
  static constexpr int kSteps = Spec::kCopies * kTiles, kShare = (kSteps - 1) / Spec::kParts + 1;
  static constexpr int kColumns = Block::kAcross / kTiles, kOwners = Spec::kBatches / Spec::kCopies;

  void* const* buffers;
  const hardware::TensorMap* maps;
  const Block block{buffers};
  const int column = blockIdx.x / Block::kDown % kColumns;
  const int owner = blockIdx.x / Block::kDown / kColumns % kOwners;
  const int part = Spec::kParts > 1 ? blockIdx.x / Block::kDown / kColumns / kOwners : 0;
  const Products<Spec> products{};

  Statistics own[Block::kOwnRows] = {};
  Fragment<Spec, kPresent<First> ? Spec::Q::kPadded : 2> first{};
  Fragment<Spec, kPresent<Second> ? Spec::V::kPadded : 2> second{};
  f32 totals[kTerms + 1][kByPairs ? Scores::kSize : Block::kOwnRows] = {};

  JAXOPS_FN void run() {
    if constexpr (kHasGradient || kPresent<Second>) {
      sum();
      finish();
    } else {
      save_statistics();
    }
  }

 private:
  JAXOPS_FN int batch_of(int step) const {
    return owner * Spec::kCopies + (Spec::kCopies > 1 ? u32(step) / kTiles : 0);
  }

  JAXOPS_FN int left_of(int step) const {
    return (column + (Spec::kCopies > 1 ? u32(step) % kTiles : step)) * Spec::kTile;
  }

  // Returns whether one of the block's rows starves.
  JAXOPS_FN bool save_statistics() {
    bool is_starved = false;
#pragma unroll
    for (int r = 0; r < Block::kOwnRows; ++r) {
      own[r] = statistics_of<Spec>(block.row(owner, r));
      is_starved |= own[r].is_starved;
    }
    if constexpr (Spec::kMayStarve) is_starved = hardware::any_in_block(is_starved);
#pragma unroll
    for (int r = 0; r < Block::kOwnRows; ++r) {
      const int query = block.top + row_of<Spec>(r);  // They are saved for whole cells.
      if (part || lane() % 4 || query / kCell * kCell >= Spec::kQueries) continue;
      own[r].is_starved = is_starved;
      saved<Spec>({buffers, owner, query}).set(query % 2, own[r]);
    }
    return is_starved;
  }

  JAXOPS_FN void sum() {
    Pipeline<Spec, kKeptBytes, Kept::kBytes - kKeptBytes + Streamed::kBytes, kOtherBytes> pipeline(
        buffers, maps);
    if constexpr (!kByPairs) {
      pipeline.keep(
          [&](Copier<Spec>& copier) { Kept(pipeline.kept).fetch(copier, batch_of(0), block.top); });
    }
    const auto kept = [&](Stage stage) {
      return Kept(kByPairs ? stage.tiles + Streamed::kBytes : pipeline.kept);
    };
    const auto fetch = [&](Copier<Spec>& copier, Stage stage, int step) {
      const int batch = batch_of(step), left = left_of(step);
      Streamed(stage.tiles).fetch(copier, batch, left);
      if constexpr (kByPairs) kept(stage).fetch(copier, batch, block.top);
      if constexpr (kOtherBytes != 0) {
        const Saved* from = &saved<Spec>({buffers, batch, left});
        copier.copy(stage.others, reinterpret_cast<const u8*>(from), kOtherBytes);
      }
    };
    const int start = part * kShare, end = minimum(start + kShare, int(kSteps));
    // A block of queries learns only now whether one starves, and then goes on to the dead tiles.
    bool is_starved = false;
#pragma unroll 1
    for (bool visits_dead = false;; visits_dead = true) {
      const auto code = [&](int step) {
        const int batch = batch_of(step), left = left_of(step);
        const Point corner = {buffers, batch, kByKeys ? left : block.top};
        return block.code(batch, left) ^ kLive * visits_dead |
               kLive * (!kByQueries && was_starved<Spec>(corner));
      };
      auto stream = pipeline.stream(visits<Spec>(start, end, code), fetch);
      if constexpr (kByQueries && Spec::kHasSoftmax) {
        if (!visits_dead) is_starved = save_statistics();
      }
      pipeline.await_kept();
#pragma unroll 1
      for (; stream.await(); stream.release()) {
        const bool is_plain = Block::is_plain(stream.visit, left_of(stream.visit.step));
        is_plain ? take<true>(kept(stream.stage()), stream)
                 : take<false>(kept(stream.stage()), stream);
      }
      if (!Spec::kMayStarve || visits_dead || !is_starved) break;
      __syncthreads();
    }
  }

  // The tensor cores work on each product while the threads finish the one before.
  template <bool Plain, class Stream>
  JAXOPS_FN void take(Kept kept, Stream& stream) {
    const int batch = batch_of(stream.visit.step), left = left_of(stream.visit.step);
    const Streamed tiles(stream.stage().tiles);
    const auto* streamed = reinterpret_cast<const Saved*>(stream.stage().others);
    Scores s, w, g;
    products.multiply(s, kept.first, tiles.first);
    if constexpr (kHasGradient) products.multiply(g, kept.second, tiles.second);
    stream.meanwhile();
    if constexpr (kByPairs && Spec::kHasSoftmax) {
#pragma unroll
      for (int r = 0; r < Block::kOwnRows; ++r) {
        const Point at = block.row(batch, r);
        own[r] = saved<Spec>(at).get(at.query % 2);
      }
    }
    const auto statistics = [&](int i) {
      return kOtherBytes ? streamed[u32(Scores::column(i)) / 2].get(i % 2) : own[Scores::row(i)];
    };
    // Both holes take the very same values, so that the compiler works out a probability only once.
    Normaliser by[Scores::kSize];

    products.template await_but<kHasGradient>(s);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      by[i] = statistics(i).normaliser;
      Spec::template weight<Plain>(block.template point<Plain>(batch, left, i), s[i], by[i].most,
                                   by[i].log2_total, w[i]);
      if (!Plain && !Block::has_column(left, i)) w[i] = 0;
    }
    Weights<Spec, Spec::kTile> weights(w);

    if constexpr (kHasGradient) {
      products.template await_but<0>(g);
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        const bool exists = Plain || Block::has_column(left, i);
        f32 terms[kTerms + 1];
        Spec::template gradient<Plain>(block.template point<Plain>(batch, left, i), s[i],
                                       by[i].most, by[i].log2_total, statistics(i).mean, g[i], g[i],
                                       terms);
        if (!exists) g[i] = 0;
#pragma unroll
        for (int t = 0; t < kTerms; ++t) {
          totals[t][kByPairs ? i : Scores::row(i)] += exists ? terms[t] : 0;
        }
      }
    }
    if constexpr (kPresent<Second>) products.accumulate(second, weights, tiles.second);
    if constexpr (kPresent<First>) {
      Weights<Spec, Spec::kTile> gradients(g);
      products.accumulate(first, gradients, tiles.first);
      products.template await_but<0>(first, gradients);
    }
    if constexpr (kPresent<Second>) products.template await_but<0>(second, weights);
  }

  JAXOPS_FN void finish() {
    const int batch = part * Spec::kBatches + batch_of(0);  // The sums' arrays count the parts too.
    if constexpr (kPresent<First>) {
#pragma unroll
      for (f32& x : first.x) x *= Spec::kScale;
      first.template store<First>(buffers, batch, block.top);
    }
    if constexpr (kPresent<Second>) second.template store<Second>(buffers, batch, block.top);
    int t = 0;
    (store_totals<Terms>(totals[t++], batch), ...);
  }

  template <class To>
  JAXOPS_FN void store_totals(const f32* sums, int batch) const {
    if constexpr (kByPairs) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        if (!block.has_row(Scores::row(i)) || !Block::has_column(left_of(0), i)) continue;
        To::store(block.template point<true>(batch, left_of(0), i), sums[i]);
      }
    } else {
#pragma unroll
      for (int r = 0; r < Block::kOwnRows; ++r) {
        const f32 total = sum_in_quad(sums[r]);
        if (lane() % 4 == 0 && block.has_row(r)) To::store(block.row(batch, r), total);
      }
    }
  }
};

}  // namespace jaxops::attention
