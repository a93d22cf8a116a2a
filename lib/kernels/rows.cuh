// The kernel for programs that reduce along rows and use the results again. A row group of threads
// takes a row, and passes over it once for each stage of reductions. The program is Spec::row.
//
// A row that fits the group's registers is read once. A longer one is read at each pass, a chunk at
// a time. A persistent group loops over many rows, and can keep the sum of each of its columns.
//
// Besides the members in operand.cuh and row_group.cuh, the Spec has:
//   kRowLength  the elements of a row
//   kRowDims    the innermost dimensions, which make a row
//   kRunDims    those that a persistent group loops over, and that every sum of columns drops
//   kChunks     how many times kVectors vectors a thread takes of a row
//   kSkewed     whether rows start anywhere in a vector. The elements before a row's first whole
//               vector and after its last are then its edge, of which a thread takes at most one. A
//               persistent group takes only rows that start alike
//   kTiled      whether a block's rows are consecutive, and pass through shared memory together
//   kHolds      whether inputs that are the same for all of a group's rows stay in registers
//   kKeeps      whether a pass may keep what it has worked out for the next, and not repeat it
//   kStaged     whether the next row is copied to shared memory while this one is at work
#pragma once

#include "kernels/columns.cuh"
#include "kernels/tile.cuh"
#include "kernels/visit.cuh"

namespace jaxops {

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Sums>
struct Rows;

template <class Spec, class... Inputs, class... Sums>
struct Rows<Spec, List<Inputs...>, List<Sums...>> : RowGroup<Spec> {
  using Index = typename Spec::Index;
  using Point = typename Box<Spec>::Point;
  using RowGroup<Spec>::kSize;
  using RowGroup<Spec>::kGroups;
  using RowGroup<Spec>::rank;
  static constexpr int kWidth = Spec::kWidth, kVectors = Spec::kVectors, kEdge = kVectors;
  static constexpr Dims kAll = Box<Spec>::kAll, kRow = Spec::kRowDims, kRun = Spec::kRunDims;
  static constexpr Dims kLast = 1ull << (Spec::kRank - 1);
  static constexpr u32 kRowLength = Spec::kRowLength;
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
    bool present;  // One past the end repeats another, since its group must reach every barrier.
    u32 head;      // The elements before its first whole vector.

    JAXOPS_FN u32 vectors() const { return (kRowLength - head) / kWidth; }
    JAXOPS_FN u32 vector(u32 chunk, int p) const { return (chunk * kVectors + p) * kSize + rank(); }

    JAXOPS_FN bool has(u32 chunk, int p) const {
      constexpr u32 kFewest = (kRowLength - kSkewed * (kWidth - 1)) / kWidth;
      return (chunk * kVectors + p + 1) * kSize <= kFewest || vector(chunk, p) < vectors();
    }

    // A vector that it lacks reads the last again: a branch would make loads wait for each other.
    JAXOPS_FN u32 column(u32 chunk, int p) const {
      return head + select(has(chunk, p), vector(chunk, p), vectors() - 1) * kWidth;
    }

    JAXOPS_FN bool has_edge() const { return kSkewed && rank() < kRowLength - vectors() * kWidth; }
    JAXOPS_FN u32 edge() const {
      return select(has_edge(), rank() < head ? rank() : rank() + vectors() * kWidth, 0u);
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
  template <class Operand, class Fetched>
  struct Part {
    Fetched vector[kVectors];
    typename Operand::Value single, next_single;  // Of the row's edge, or the row's only one.
  };

  template <class In>
  using Fetched =
      If<kStream<In> || (!kSkewed && (In::kAlong & kLast)),
         decltype(In::template load<kWidth>(nullptr, 0u)), Array<typename In::Value, kWidth>>;

  void* const* buffers;
  const Geometry& geometry;
  Index step;  // Along the run, of the block's first group.
  Row row;
  struct : Part<Inputs, Fetched<Inputs>>..., ColumnTotals<Spec, Sums>... {
  } held;

  JAXOPS_FN Rows(void* const* buffers, const Geometry& geometry)
      : buffers(buffers), geometry(geometry) {}

  template <class In>
  JAXOPS_FN Part<In, Fetched<In>>& part_of() {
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
  JAXOPS_FN Fetched<In> load(u32 column) const {
    if constexpr (kStream<In> || (!kSkewed && (In::kAlong & kLast))) {
      return In::template load<kWidth>(buffers, offset<In::kAlong>(row, column));
    } else {
      Fetched<In> elements;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) elements[i] = element<In>(row, column + kSkewed * i);
      return elements;
    }
  }

  template <bool Wanted, class In>
  JAXOPS_FN void fetch_if(u32 chunk = 0) {
    if constexpr (Wanted) {
#pragma unroll
      for (int p = 0; p < kVectors; ++p) {
        if constexpr (kStaged<In>) {
          part_of<In>().vector[p] = Fetched<In>::load(staging<In>(p), 0u);
        } else if constexpr (Spec::kTiled && kStream<In>) {
          part_of<In>().vector[p] =
              Fetched<In>::load(Tile<Spec, In>::memory(), in_tile(row.column(0, p)));
        } else {
          part_of<In>().vector[p] = load<In>(row.column(chunk, p));
        }
      }
      if (kSkewed && kHeld<In>) part_of<In>().single = element<In>(row, row.edge());
    }
  }

  JAXOPS_FN u32 in_tile(u32 column) const { return this->group() * kRowLength + column; }

  // Of the tile whose first row is the one at `step`.
  JAXOPS_FN u32 tile_size(Index step) const {
    return minimum<Index>(geometry.space.template size<kRun>() - step, kGroups) * kRowLength;
  }

  // A thread's own room for a vector. No other thread touches it.
  template <class In>
  static JAXOPS_FN void* staging(int p) {
    __shared__ typename Fetched<In>::Words memory[kVectors][Spec::kThreads];
    return &memory[p][threadIdx.x];
  }

  template <class In>
  JAXOPS_FN void fetch_ahead(const Row& next, Index step) const {
    if constexpr (kStream<In> && Spec::kTiled) {
      Tile<Spec, In>::fill(buffers, step * kRowLength, tile_size(step));
    } else if constexpr (kStaged<In>) {
#pragma unroll
      for (int p = 0; p < kVectors; ++p) {
        const Index at = offset<kAll>(next, next.column(0, p));
        In::template copy<kWidth>(staging<In>(p), buffers, at, Index(0));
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

  // Where a pass's values go: into an array, or into the sum of their column.
  template <class Out, class Term>
  struct Sink {
    using Value = Term;
    Rows& rows;

    template <int N>
    JAXOPS_FN void take(int p, u32 column, const Array<Value, N>& elements) const {
      if (!rows.row.present) return;
      if constexpr (Out::kSummed) {
        static_cast<ColumnTotals<Spec, Out>&>(rows.held).add(p, elements);
      } else if constexpr (Spec::kTiled) {
        Vector<typename Out::Element, N>::store(Tile<Spec, Out>::memory(), rows.in_tile(column),
                                                elements);
      } else {
        Out::store(rows.buffers, rows.template offset<kAll>(rows.row, column), elements);
      }
    }

    JAXOPS_FN void flush() const {
      if constexpr (Spec::kTiled && !Out::kSummed) {
        __syncthreads();
        Tile<Spec, Out>::flush(rows.buffers, rows.step * kRowLength, rows.tile_size(rows.step));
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
      Out::store(buffers, offset<kAll & ~kRow>(row, 0), Array<typename Out::Value, 1>{value});
    }
  }

  // Calls body.at(fast, an element of each of Reads, a term for each sink) along the row.
  template <class... Reads, class Body, class... Sinks>
  JAXOPS_FN void pass(Body body, Sinks&&... sinks) {
    if constexpr (!Spec::kKeeps) (forget<Reads>(), ...);
#pragma unroll 1
    for (u32 chunk = 0; chunk < Spec::kChunks; ++chunk) {
      if constexpr (!kResident) {
        (fetch_if<kStream<Reads>, Reads>(chunk), ...);
        hardware::issue_loads();
      }
#pragma unroll
      for (int p = 0; p < kVectors; ++p) {
        if (!row.has(chunk, p)) break;
        const u32 column = row.column(chunk, p);
        Visit<Spec, kWidth, Fetched<Reads>...>::run(p, column, body, vector_of<Reads>(p, column)...,
                                                    terms_for<kWidth>(sinks)...);
      }
    }
    (sinks.flush(), ...);
    if constexpr (kSkewed) {
      if (!row.has_edge()) return;
      Visit<Spec, 1, Array<typename Reads::Value, 1>...>::run(
          kEdge, row.edge(), body, edge_of<Reads>()..., terms_for<1>(sinks)...);
    }
  }

  // Otherwise the compiler would keep what one pass made of a vector for the next, in many more
  // registers than the vector takes. And it would put off each load until a branch needs it.
  template <class In>
  JAXOPS_FN void forget() {
    if constexpr (kStream<In> && kResident) {
#pragma unroll
      for (auto& vector : part_of<In>().vector) {
#pragma unroll
        for (auto& word : vector.words.word) hardware::forget(word);
      }
    }
  }

  template <class In>
  JAXOPS_FN Fetched<In> vector_of(int p, u32 column) {
    if constexpr (kStream<In> || kHeld<In>) {
      return part_of<In>().vector[p];
    } else {
      return load<In>(column);
    }
  }

  template <class In>
  JAXOPS_FN Array<typename In::Value, 1> edge_of() {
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
    const u32 head = kSkewed ? u32(-geometry.space.offset(point)) % kWidth : 0;
    return {point, kGroups == 1 || step < length, head};
  }

  // With the head of the group's first row, the compiler can see that its columns never change.
  JAXOPS_FN Row later_row(const Row& first, Point start, Index step) const {
    const Row later = row_at(start, step);
    return {kSkewed && !later.present ? first.point : later.point, later.present, first.head};
  }

  // Neighbouring blocks take neighbouring rows, so those in flight cross memory together.
  JAXOPS_FN void run() {
    constexpr Dims kApart = kAll & ~kRow & ~kRun;
    const Index job = blockIdx.x / Spec::kBlocks, runs = geometry.space.template size<kApart>();
    const Index share = job / runs, stride = Index(geometry.shares) * kGroups;
    const Index length = geometry.space.template size<kRun>(), group = this->group();
    const Point start = geometry.space.template point<kApart>(job % runs);

    step = share * kGroups;
    const Row first = row = row_at(start, step + group);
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
      const Row next = later_row(first, start, step + stride + group);
      (advance<Inputs>(), ...);
      if (!is_last) (fetch_single<Inputs>(next), ...);
      if (!is_last) (fetch_ahead<Inputs>(next, step + stride), ...);
      if constexpr (Spec::kStaged) hardware::commit_copies();
      if (step == share * kGroups) this->gather();
      Spec::row(*this);
      if (is_last) break;
      row = next;
    }
    row = first;
    (conclude<Sums>(share), ...);
  }
};

}  // namespace jaxops
