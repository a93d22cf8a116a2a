// The kernel for a scatter, whose entries have been sorted by their keys. A key is where a slice of
// the table starts, so the terms for one slice are a run of consecutive entries.
//
// A thread combines a chunk of entries, one vector wide, as it works out their terms. A run that
// lies inside the chunk is complete, and goes to the table. The first and the last may go on in
// other chunks, so they become two entries of a far shorter list, which the next launch takes.
// Nothing is atomic, the order is fixed, and a common index costs what a rare one does.
//
// Besides the members in operand.cuh, where kVectors counts entries, its Spec has:
//   kEntryDims  the dimensions that the entries count through. The others are the columns
#pragma once

#include "kernels/reducer.cuh"
#include "kernels/view.cuh"

namespace jaxops {

// A table of T, each of whose elements is combined by R with terms of type V, and rounded to
// `Rounded`. It is known to hold R's start, unless `HasBase`. `Within` leads from a column to its
// place in a slice. The buffers from `First` on are those of the members, in order, except that
// the table is an operand too, and that `order` is missing if the entries came sorted.
template <int First, class Key, bool Ordered, class T, class Rounded, class V, class R,
          bool HasBase, class Within>
struct Table {
  using Value = V;
  using Reducer = R;
  static constexpr Key kNowhere = ~Key(0);  // The key of a term that is dropped.

  void* const* buffers;

  JAXOPS_FN void* keys() const { return buffers[First]; }
  JAXOPS_FN void* order() const { return buffers[First + 1]; }
  JAXOPS_FN void* table() const { return buffers[First + Ordered + 2]; }
  JAXOPS_FN void* next_keys() const { return buffers[First + Ordered + 3]; }
  JAXOPS_FN void* next_terms() const { return buffers[First + Ordered + 4]; }

  template <class Index>
  JAXOPS_FN Key key(Index position) const {
    return Vector<Key, 1>::load(keys(), position)[0];
  }

  template <class Index>
  JAXOPS_FN Index entry(Index position) const {
    return Ordered ? Index(Vector<Key, 1>::load(order(), position)[0]) : position;
  }

  template <int N, class Index>
  JAXOPS_FN void conclude(Key key, Index column, Array<V, N> totals) const {
    if (key == kNowhere) return;
    const Key at = key + Within::at(Key(column));
    Vector<T, N> base;
    if constexpr (HasBase) base = Vector<T, N>::load(table(), at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      totals[i] = R::of(HasBase ? V(base[i]) : R::template start<V>(), totals[i]);
      if constexpr (!kSame<T, Rounded>) totals[i] = convert<Rounded>(totals[i]);
    }
    Vector<T, N>::store(table(), at, totals);
  }

  template <int N, class Index>
  JAXOPS_FN void pass_on(Key key, Index entry, Index columns, Index column,
                         const Array<V, N>& totals) const {
    if (column == 0) Vector<Key, 1>::store(next_keys(), entry, Array<Key, 1>{key});
    Vector<V, N>::store(next_terms(), entry * columns + column, totals);
  }
};

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Outputs>
struct Scatter;

template <class Spec, class... Inputs, class Out>
struct Scatter<Spec, List<Inputs...>, List<Out>> {
  using Index = typename Spec::Index;
  using Point = typename Box<Spec>::Point;
  using Value = typename Out::Value;
  using Reducer = typename Out::Reducer;
  static constexpr int kWidth = Spec::kWidth, kVectors = Spec::kVectors;
  static constexpr Dims kEntries = Spec::kEntryDims, kColumns = Box<Spec>::kAll & ~kEntries;
  using Totals = Array<Value, kWidth>;

  struct Geometry {
    Box<Spec> space;
    Divisor<Index> vectors;  // Of one entry.
    u64 chunk;               // Its entries.
  };

  void* const* buffers;
  const Geometry& geometry;

  template <class In>
  JAXOPS_FN auto load(const Point& point) const {
    const Index offset = geometry.space.template offset<In::kAlong>(point);
    if constexpr (Access<Spec, In::kAlong>::kContiguous) {
      return In::template load<kWidth>(buffers, offset);
    } else {
      return Array<typename In::Value, kWidth>::filled(In::template load<1>(buffers, offset)[0]);
    }
  }

  JAXOPS_FN Point point(Index entry, Index column) const {
    Point point = geometry.space.template point<kEntries>(entry);
    const Point across = geometry.space.template point<kColumns>(column);
#pragma unroll
    for (int d = 0; d < Spec::kRank; ++d) point[d] += across[d];
    return point;
  }

  JAXOPS_FN void run() const {
    Index chunk = Index(blockIdx.x) * Spec::kThreads + threadIdx.x;
    const Index column = geometry.vectors.peel(chunk) * kWidth, columns = geometry.vectors * kWidth;
    const Index entries = geometry.space.template size<kEntries>(), length = geometry.chunk;
    const Index first = chunk * length, end = first + length < entries ? first + length : entries;
    if (first >= entries) return;

    const Out out = {buffers};
    const Totals none = Totals::filled(Reducer::template none<Value>());
    const bool is_alone = entries <= length;
    bool is_first = !is_alone;
    auto key = out.key(first);
    Totals totals = none;
    auto end_run = [&] {
      if (is_first) {
        out.pass_on(key, 2 * chunk, columns, column, totals);
      } else {
        out.conclude(key, column, totals);
      }
      is_first = false, totals = none;
    };

#pragma unroll 1
    for (Index at = first; at < end; at += kVectors) {
      // As in map.cuh, every load is issued before the first use, and none waits for a branch.
      Arguments<Spec, Inputs...> values;
      decltype(key) keys[kVectors];
#pragma unroll
      for (int p = 0; p < kVectors; ++p) {
        const Index position = at + p < end ? at + p : at;
        [[maybe_unused]] const Point own = point(out.entry(position), column);
        keys[p] = out.key(position);
        ((values.template of<Inputs>()[p] = load<Inputs>(own)), ...);
      }
      hardware::issue_loads();
#pragma unroll
      for (int p = 0; p < kVectors; ++p) {
        if (at + p >= end) break;
        if (keys[p] != key) end_run(), key = keys[p];
        Results<kVectors, kWidth, Out> results;
        evaluate<Spec>(p, p + 1, values, results);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          totals[i] = Reducer::of(totals[i], results.template of<Out>()[p][i]);
        }
      }
    }
    if (is_first || is_alone) end_run();
    if (!is_alone) out.pass_on(key, 2 * chunk + 1, columns, column, totals);
  }
};

}  // namespace jaxops
