// Streams tiles through two stages in shared memory, in two ways: every thread copies its
// share, or one asks Hopper's copy engine.
//
// A `fetch` is a function of the copier, which calls its `copy` for each part of a stage.
#pragma once

#include "attention/tile.cuh"
#include "attention/visits.cuh"

namespace jaxops::attention {

// One is worked on while the next arrives. More gained nothing where a multiprocessor has other
// blocks to turn to.
constexpr int kStages = 2;

template <class Spec>
struct ThreadCopier {
  void* const* buffers;

  JAXOPS_FN ThreadCopier(void* const* buffers, const hardware::TensorMap*, u8*)
      : buffers(buffers) {}

  template <class Tile>
  JAXOPS_FN void copy(Tile tile, int batch, int top) const {
    using Matrix = typename Tile::Matrix;
    constexpr int kCount = Tile::kRows * Tile::kChunks, kEach = 16 / Matrix::kBytes;
    constexpr bool kIsWhole = Matrix::kLength % Tile::kRows == 0;
    const u8* corner = Matrix::address(buffers, batch, top, 0);
#pragma unroll
    for (int first = 0; first < kCount; first += Spec::kThreads) {
      const int i = first + threadIdx.x, row = u32(i) / Tile::kChunks, c = u32(i) % Tile::kChunks;
      if (kCount % Spec::kThreads && i >= kCount) break;
      const bool exists = (kIsWhole || top + row < Matrix::kLength) &&
                          (Matrix::kWidth == Matrix::kPadded || c * kEach < Matrix::kWidth);
      const u8* from = exists ? Matrix::address(buffers, batch, top + row, c * kEach) : corner;
      hardware::copy_or_clear(tile.chunk(row, c), from, exists);
    }
  }

  JAXOPS_FN void copy(u8* to, const u8* from, int bytes) const {
    const int at = 16 * threadIdx.x;
    if (at < bytes) hardware::copy_or_clear(to + at, from + at, true);
  }

  // It arrives with the first stage.
  template <class Fetch>
  JAXOPS_FN void request_kept(u32, Fetch fetch) {
    fetch(*this);
  }
  JAXOPS_FN void await_kept() const {}

  template <class Fetch>
  JAXOPS_FN void request(bool exists, u32, u32, Fetch fetch) {
    if (exists) fetch(*this);
    hardware::commit_copies();
  }

  // The barrier also says that all are done with the stage that the next request overwrites.
  JAXOPS_FN void await(u32) const {
    hardware::await_copies();
    __syncthreads();
  }
  JAXOPS_FN void release(u32) const {}
  JAXOPS_FN void drain() const { hardware::await_copies(); }
};

template <class Spec>
struct BulkCopier {
  const hardware::TensorMap* maps;
  u64 *full, *empty, *kept;  // Barriers. The first two are one for each stage.
  u64* told = nullptr;       // That which the copies now being requested report to.

  JAXOPS_FN BulkCopier(void* const*, const hardware::TensorMap* maps, u8* barriers)
      : maps(maps),
        full(reinterpret_cast<u64*>(barriers)),
        empty(full + kStages),
        kept(empty + kStages) {
    if (threadIdx.x == 0) {
      for (int i = 0; i < kStages; ++i) {
        hardware::open_barrier(full + i, 1);
        hardware::open_barrier(empty + i, Spec::kThreads);
      }
      hardware::open_barrier(kept, 1);
    }
    __syncthreads();
  }

  template <class Tile>
  JAXOPS_FN void copy(Tile tile, int batch, int top) const {
    using Matrix = typename Tile::Matrix;
#pragma unroll
    for (int p = 0; p < Tile::kPanels; ++p) {
      hardware::copy_box(tile.start + p * Tile::kPanelBytes, maps + Matrix::kMap,
                         p * 128 / Matrix::kBytes, Matrix::inner(batch), top, Matrix::outer(batch),
                         told);
    }
  }

  JAXOPS_FN void copy(u8* to, const u8* from, int bytes) const {
    hardware::copy_bytes(to, from, bytes, told);
  }

  template <class Fetch>
  JAXOPS_FN void request_kept(u32 bytes, Fetch fetch) {
    ask(kept, bytes, fetch);
  }
  JAXOPS_FN void await_kept() const { hardware::await_phase(kept, 0); }

  // A barrier that is new counts as having ended a phase of parity 1.
  template <class Fetch>
  JAXOPS_FN void request(bool exists, u32 turn, u32 bytes, Fetch fetch) {
    if (!exists) return;
    hardware::await_phase(empty + turn % kStages, ~(turn / kStages) & 1, threadIdx.x == 0);
    ask(full + turn % kStages, bytes, fetch);
  }

  JAXOPS_FN void await(u32 turn) const {
    hardware::await_phase(full + turn % kStages, turn / kStages & 1);
  }

  // An arrival orders its own thread's reads. racecheck lets no lane speak for its warp.
  JAXOPS_FN void release(u32 turn) const { hardware::arrive(empty + turn % kStages); }
  JAXOPS_FN void drain() const {}

 private:
  template <class Fetch>
  JAXOPS_FN void ask(u64* barrier, u32 bytes, Fetch fetch) {
    if (threadIdx.x == 0) {
      hardware::arrive_expecting(told = barrier, bytes);
      fetch(*this);
    }
    __syncwarp();
  }
};

template <class Spec>
using Copier = If<Spec::kCopiesInBulk, BulkCopier<Spec>, ThreadCopier<Spec>>;

struct Stage {
  u8 *tiles, *others;
};

// Shared memory holds what the block keeps, then each stage's tiles, then each stage's few other
// bytes, and last the barriers.
template <class Spec, int KeptBytes, int TileBytes, int OtherBytes = 0>
struct Pipeline {
  static constexpr int kOthers = KeptBytes + kStages * TileBytes;
  static constexpr int kBarriers = kOthers + kStages * OtherBytes;
  static_assert(kBarriers + 8 * (2 * kStages + 1) <= Spec::kSharedBytes);

  u8* const kept = hardware::dynamic_shared();
  Copier<Spec> copier;
  u32 turn = 0;

  JAXOPS_FN Pipeline(void* const* buffers, const hardware::TensorMap* maps)
      : copier(buffers, maps, kept + kBarriers) {}

  template <class Fetch>
  JAXOPS_FN void keep(Fetch fetch) {
    copier.request_kept(KeptBytes, fetch);
  }

  JAXOPS_FN void await_kept() const {
    if constexpr (KeptBytes != 0) copier.await_kept();
  }

  JAXOPS_FN Stage stage(u32 when) const {
    const u32 slot = when % kStages;
    return {kept + KeptBytes + slot * TileBytes, kept + kOthers + slot * OtherBytes};
  }

  // Each turn is an `await`, a `meanwhile` once the first products have started, and a `release`.
  template <class Visits, class Fetch>
  struct Stream {
    Pipeline& pipeline;
    Visits visits;
    Fetch fetch;
    Visit visit = {}, coming = {};

    JAXOPS_FN Stage stage() const { return pipeline.stage(pipeline.turn); }

    // Returns whether there is another visit.
    JAXOPS_FN bool await() {
      visit = coming;
      if (visit.step < 0) return pipeline.copier.drain(), false;
      pipeline.copier.await(pipeline.turn);
      // A warp's products do not run in the background, so nothing can hide behind them.
      if constexpr (!Spec::kWarpgroups) coming = request(1);
      return true;
    }

    JAXOPS_FN void meanwhile() {
      if constexpr (Spec::kWarpgroups) coming = request(1);
    }

    JAXOPS_FN void release() { pipeline.copier.release(pipeline.turn++); }

    JAXOPS_FN Visit request(int ahead) {
      const Visit next = visits.next();
      const u32 when = pipeline.turn + ahead;
      pipeline.copier.request(next.step >= 0, when, TileBytes + OtherBytes, [&](Copier<Spec>& by) {
        fetch(by, pipeline.stage(when), next.step);
      });
      return next;
    }
  };

  // It calls fetch(copier, stage, step) for each visit. Before a second stream, the block must
  // meet.
  template <class Visits, class Fetch>
  JAXOPS_FN Stream<Visits, Fetch> stream(Visits visits, Fetch fetch) {
    Stream<Visits, Fetch> made = {*this, visits, fetch};
    made.coming = made.request(0);
    return made;
  }
};

}  // namespace jaxops::attention
