// The kernel for programs that reduce along rows and use the results again. A team of threads takes
// a row, and sweeps over it once for each round of reductions. Spec::row(team) is the program.
//
// A row that fits the team's registers is read once. A longer one is read at each sweep, a chunk at
// a time. A team may walk along many rows, and keep the sum of each of its columns as it goes.
//
// Besides the members in operand.cuh and team.cuh, the Spec has:
//   kRowDims    the innermost dimensions, which make a row
//   kRunDims    those that a team walks along, and that every sum of columns drops
//   kChunks     how many times kPacks packs a thread takes of a row
//   kSkewed     whether rows start anywhere in a pack. The elements before a row's first whole pack
//               and after its last are then its edge, of which a thread takes at most one. A team
//               walks only along rows that start alike
//   kTiled      whether a block's rows are consecutive, and pass through shared memory together
//   kHolds      whether inputs that are the same throughout a walk stay in registers
//   kKeeps      whether a sweep may keep what it has worked out for the next, and not repeat it
//   kStaged     whether the next row is copied to shared memory while this one is at work
#pragma once

#include "kernels/columns.cuh"
#include "kernels/tile.cuh"
#include "kernels/visit.cuh"

namespace jaxops {

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Sums>
struct Rows;

template <class Spec, class... Inputs, class... Sums>
struct Rows<Spec, List<Inputs...>, List<Sums...>> : Team<Spec> {
  using Index = typename Spec::Index;
  using Point = typename Box<Spec>::Point;
  using Team<Spec>::kSize;
  using Team<Spec>::kTeams;
  using Team<Spec>::rank;
  static constexpr int kLanes = Spec::kLanes, kPacks = Spec::kPacks, kEdge = kPacks;
  static constexpr Dims kAll = Box<Spec>::kAll, kRow = Spec::kRowDims, kRun = Spec::kRunDims;
  static constexpr Dims kLast = 1ull << (Spec::kRank - 1);
  static constexpr u32 kWidth = Spec::kWidth;
  static constexpr bool kSkewed = Spec::kSkewed, kResident = Spec::kChunks == 1;

  struct Geometry {
    Box<Spec> space;
    u64 shares;  // The jobs that take turns along one run.
    Columns<List<Sums...>> columns;

    template <class>
    JAXOPS_FN Index parts() const {
      return shares;
    }
  };

  struct Row {
    Point point;
    bool present;  // One past the end repeats another, since its team must reach every barrier.
    u32 head;      // The elements before its first whole pack.

    JAXOPS_FN u32 packs() const { return (kWidth - head) / kLanes; }
    JAXOPS_FN u32 pack(u32 chunk, int p) const { return (chunk * kPacks + p) * kSize + rank(); }

    JAXOPS_FN bool has(u32 chunk, int p) const {
      constexpr u32 kFewest = (kWidth - kSkewed * (kLanes - 1)) / kLanes;
      return (chunk * kPacks + p + 1) * kSize <= kFewest || pack(chunk, p) < packs();
    }

    // A pack that it lacks reads the last again: a branch would make loads wait for each other.
    JAXOPS_FN u32 column(u32 chunk, int p) const {
      return head + select(has(chunk, p), pack(chunk, p), packs() - 1) * kLanes;
    }

    JAXOPS_FN bool has_edge() const { return kSkewed && rank() < kWidth - packs() * kLanes; }
    JAXOPS_FN u32 edge() const {
      return select(has_edge(), rank() < head ? rank() : rank() + packs() * kLanes, 0u);
    }
  };

  template <class In>
  static constexpr bool kStream = In::kInMemory && In::kAlong == kAll;
  template <class In>
  static constexpr bool kHeld =
      Spec::kHolds && In::kInMemory && (In::kAlong & kRow) && !(In::kAlong & kRun) && !kStream<In>;
  template <class In>
  static constexpr bool kStaged = Spec::kStaged && !Spec::kTiled && kStream<In>;

  // What a thread has of a row. The rest of its operands, and their unused members, cost nothing.
  template <class Operand, class Packed>
  struct Part {
    Packed pack[kPacks];
    typename Operand::Value single, next_single;  // Of the row's edge, or the row's only one.
  };

  template <class In>
  using Packed =
      If<kStream<In> || (!kSkewed && (In::kAlong & kLast)),
         decltype(In::template load<kLanes>(nullptr, 0u)), Lanes<typename In::Value, kLanes>>;

  void* const* buffers;
  const Geometry& geometry;
  Index step;  // Along the run, of the block's first team.
  Row row;
  struct : Part<Inputs, Packed<Inputs>>..., ColumnTotals<Spec, Sums>... {
  } held;

  JAXOPS_FN Rows(void* const* buffers, const Geometry& geometry)
      : buffers(buffers), geometry(geometry) {}

  template <class In>
  JAXOPS_FN Part<In, Packed<In>>& part_of() {
    return held;
  }

  template <Dims Along>
  JAXOPS_FN Index offset(const Row& of, u32 column) const {
    const auto& space = geometry.space;
    const Index within = (Along & kRow) == kRow
                             ? column
                             : space.template offset<Along>(space.template point<kRow>(column));
    return space.template offset<Along>(of.point) + within;
  }

  template <class In>
  JAXOPS_FN typename In::Value element(const Row& of, u32 column) const {
    return In::template load<1>(buffers, offset<In::kAlong>(of, column))[0];
  }

  template <class In>
  JAXOPS_FN Packed<In> load(u32 column) const {
    if constexpr (kStream<In> || (!kSkewed && (In::kAlong & kLast))) {
      return In::template load<kLanes>(buffers, offset<In::kAlong>(row, column));
    } else {
      Packed<In> lanes;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) lanes[i] = element<In>(row, column + kSkewed * i);
      return lanes;
    }
  }

  template <bool Wanted, class In>
  JAXOPS_FN void fetch_if(u32 chunk = 0) {
    if constexpr (Wanted) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        if constexpr (kStaged<In>) {
          part_of<In>().pack[p] = Packed<In>::load(staging<In>(p), 0u);
        } else if constexpr (Spec::kTiled && kStream<In>) {
          part_of<In>().pack[p] =
              Packed<In>::load(Tile<Spec, In>::memory(), in_tile(row.column(0, p)));
        } else {
          part_of<In>().pack[p] = load<In>(row.column(chunk, p));
        }
      }
      if (kSkewed && kHeld<In>) part_of<In>().single = element<In>(row, row.edge());
    }
  }

  JAXOPS_FN u32 in_tile(u32 column) const { return this->team() * kWidth + column; }

  // Of the tile whose first row is the one at `step`.
  JAXOPS_FN u32 tile_size(Index step) const {
    return minimum<Index>(geometry.space.template size<kRun>() - step, kTeams) * kWidth;
  }

  // A thread's own room for a pack. No other thread touches it.
  template <class In>
  static JAXOPS_FN void* staging(int p) {
    __shared__ typename Packed<In>::Words memory[kPacks][Spec::kThreads];
    return &memory[p][threadIdx.x];
  }

  template <class In>
  JAXOPS_FN void fetch_ahead(const Row& next, Index step) const {
    if constexpr (kStream<In> && Spec::kTiled) {
      Tile<Spec, In>::fill(buffers, step * kWidth, tile_size(step));
    } else if constexpr (kStaged<In>) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        const Index at = offset<kAll>(next, next.column(0, p));
        In::template copy<kLanes>(staging<In>(p), buffers, at, Index(0));
      }
    }
  }

  // Single elements are loaded a row ahead, so that no row waits for them.
  template <class In>
  static constexpr bool kSingle = !(In::kAlong & kRow) || (kSkewed && kResident && kStream<In>);

  template <class In>
  JAXOPS_FN void fetch_single(const Row& next) {
    if constexpr (kSingle<In>) part_of<In>().next_single = element<In>(next, next.edge());
  }

  template <class In>
  JAXOPS_FN void advance() {
    if constexpr (kSingle<In>) part_of<In>().single = part_of<In>().next_single;
  }

  // Of an input that has one element a row.
  template <class In>
  JAXOPS_FN typename In::Value statistic() {
    return part_of<In>().single;
  }

  // Where a sweep's values go: into an array, or into the sum of their column.
  template <class Out, class Term>
  struct Sink {
    using Value = Term;
    Rows& rows;

    template <int N>
    JAXOPS_FN void take(int p, u32 column, const Lanes<Value, N>& lanes) const {
      if (!rows.row.present) return;
      if constexpr (Out::kSummed) {
        static_cast<ColumnTotals<Spec, Out>&>(rows.held).add(p, lanes);
      } else if constexpr (Spec::kTiled) {
        Pack<typename Out::Element, N>::store(Tile<Spec, Out>::memory(), rows.in_tile(column),
                                              lanes);
      } else {
        Out::store(rows.buffers, rows.template offset<kAll>(rows.row, column), lanes);
      }
    }

    JAXOPS_FN void flush() const {
      if constexpr (Spec::kTiled && !Out::kSummed) {
        __syncthreads();
        Tile<Spec, Out>::flush(rows.buffers, rows.step * kWidth, rows.tile_size(rows.step));
      }
    }
  };

  template <class Out, class Term>
  JAXOPS_FN Sink<Out, Term> sink() {
    return {*this};
  }

  // Of a value that has one element a row.
  template <class Out>
  JAXOPS_FN void store(typename Out::Value value) const {
    if (row.present && rank() == 0) {
      Out::store(buffers, offset<kAll & ~kRow>(row, 0), Lanes<typename Out::Value, 1>{value});
    }
  }

  // Calls body.at(fast, an element of each of Reads, a term for each sink) along the row.
  template <class... Reads, class Body, class... Sinks>
  JAXOPS_FN void sweep(Body body, Sinks&&... sinks) {
    if constexpr (!Spec::kKeeps) (forget<Reads>(), ...);
#pragma unroll 1
    for (u32 chunk = 0; chunk < Spec::kChunks; ++chunk) {
      if constexpr (!kResident) {
        (fetch_if<kStream<Reads>, Reads>(chunk), ...);
        hardware::issue_loads();
      }
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        if (!row.has(chunk, p)) break;
        const u32 column = row.column(chunk, p);
        Visit<Spec, kLanes, Packed<Reads>...>::run(p, column, body, pack_of<Reads>(p, column)...,
                                                   terms_for<kLanes>(sinks)...);
      }
    }
    (sinks.flush(), ...);
    if constexpr (kSkewed) {
      if (!row.has_edge()) return;
      Visit<Spec, 1, Lanes<typename Reads::Value, 1>...>::run(
          kEdge, row.edge(), body, edge_of<Reads>()..., terms_for<1>(sinks)...);
    }
  }

  // Otherwise the compiler would keep what one sweep made of a pack for the next, in many more
  // registers than the pack takes. And it would put off each load until a branch needs it.
  template <class In>
  JAXOPS_FN void forget() {
    if constexpr (kStream<In> && kResident) {
#pragma unroll
      for (auto& pack : part_of<In>().pack) {
#pragma unroll
        for (auto& word : pack.words.word) hardware::forget(word);
      }
    }
  }

  template <class In>
  JAXOPS_FN Packed<In> pack_of(int p, u32 column) {
    if constexpr (kStream<In> || kHeld<In>) {
      return part_of<In>().pack[p];
    } else {
      return load<In>(column);
    }
  }

  template <class In>
  JAXOPS_FN Lanes<typename In::Value, 1> edge_of() {
    const bool kept = kResident && (kStream<In> || kHeld<In>);
    return {kept ? part_of<In>().single : element<In>(row, row.edge())};
  }

  template <class S>
  JAXOPS_FN void conclude(Index share) {
    const Index first = offset<S::kAlong>(row, 0);
    static_cast<ColumnTotals<Spec, S>&>(held).conclude(S::in(buffers), geometry, row, first, share);
  }

  JAXOPS_FN Row row_at(Point point, Index step) const {
    const Index length = geometry.space.template size<kRun>();
    const Point along = geometry.space.template point<kRun>(minimum(step, length - 1));
#pragma unroll
    for (int d = 0; d < Spec::kRank; ++d) point[d] += along[d];
    const u32 head = kSkewed ? u32(-geometry.space.offset(point)) % kLanes : 0;
    return {point, kTeams == 1 || step < length, head};
  }

  // With the head of the team's first row, the compiler can see that its columns never change.
  JAXOPS_FN Row later_row(const Row& first, Point start, Index step) const {
    const Row later = row_at(start, step);
    return {kSkewed && !later.present ? first.point : later.point, later.present, first.head};
  }

  // Neighbouring blocks take neighbouring rows, so the blocks in flight sweep memory together.
  JAXOPS_FN void run() {
    constexpr Dims kApart = kAll & ~kRow & ~kRun;
    const Index job = blockIdx.x / Spec::kBlocks, runs = geometry.space.template size<kApart>();
    const Index share = job / runs, stride = Index(geometry.shares) * kTeams;
    const Index length = geometry.space.template size<kRun>(), team = this->team();
    const Point start = geometry.space.template point<kApart>(job % runs);

    step = share * kTeams;
    const Row first = row = row_at(start, step + team);
    if constexpr (Spec::kStaged) {
      (fetch_ahead<Inputs>(first, step), ...);
      hardware::commit_copies();
    }
    (fetch_single<Inputs>(first), ...);
    (fetch_if<kHeld<Inputs>, Inputs>(), ...);
#pragma unroll 1
    for (;; step += stride) {
      const bool is_last = stride >= length || step + stride >= length;
      if constexpr (Spec::kStaged) hardware::await_copies();
      if constexpr (Spec::kTiled) __syncthreads();
      (fetch_if<kStream<Inputs> && kResident, Inputs>(), ...);
      if constexpr (Spec::kKeeps && !Spec::kStaged) (forget<Inputs>(), ...);
      if (Spec::kTiled && !is_last) __syncthreads();
      const Row next = later_row(first, start, step + stride + team);
      (advance<Inputs>(), ...);
      if (!is_last) (fetch_single<Inputs>(next), ...);
      if (!is_last) (fetch_ahead<Inputs>(next, step + stride), ...);
      if constexpr (Spec::kStaged) hardware::commit_copies();
      if (step == share * kTeams) this->gather();
      Spec::row(*this);
      if (is_last) break;
      row = next;
    }
    row = first;
    (conclude<Sums>(share), ...);
  }
};

}  // namespace jaxops
