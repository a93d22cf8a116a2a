// The kernel for a scatter, whose entries have been sorted by their keys. A key is the number of a
// slice of the table, so the terms for one slice are a run of consecutive entries.
//
// A thread combines a chunk of entries, one vector wide, as it works out their terms. A run that
// lies inside the chunk is complete, and goes to the table. The first and the last may go on in
// other chunks, so they become two entries of a far shorter list, which the next launch takes.
// Nothing is atomic, the order is fixed, and a common index costs what a rare one does.
//
// Without a base, a launch before all these clears the table. XLA would take twice as long.
//
// Besides the members in operand.cuh, where kVectors counts entries, its Spec has:
//   kEntryDims  the dimensions that the entries count through. The others are the columns
//   kPermuted   whether a sort has moved the entries, so that each has its first place beside it
//   kHasBase    whether the table holds anything but what its reducer starts from
//   kCleared    the vectors that a thread clears
#pragma once

#include "kernels/reducer.cuh"
#include "kernels/view.cuh"

namespace jaxops {

// A table of T, each of whose elements is combined by R with terms of type V, and rounded to
// `Rounded`. `Slices` leads from a key to its slice, and `Within` from a column to its place there.
// The other arguments are buffers: the sorted keys, their first places, and the next list.
template <int Buffer, class T, class Rounded, class V, class R, class Slices, class Within,
          class Key, class Place, int Keys, int Places, int NextKeys, int NextTerms>
struct Scattered {
  using Value = V;
  using Reducer = R;
  static constexpr int kWidest = 128 / kBits<T>;
  static constexpr Key kNowhere = Key(~Key(0));  // The key of a term that is dropped.

  void* const* buffers;

  template <class Index>
  JAXOPS_FN Key key(Index position) const {
    return Vector<Key, 1>::load(buffers[Keys], position)[0];
  }

  template <class Index>
  JAXOPS_FN Index place(Index position) const {
    return Vector<Place, 1>::load(buffers[Places], position)[0];
  }

  template <class Index>
  static JAXOPS_FN Index offset(Key key, Index column) {
    return Slices::at(Index(key)) + Within::at(column);
  }

  template <int N, class Index>
  JAXOPS_FN Vector<T, N> base(Key key, Index column) const {
    return key == kNowhere ? Vector<T, N>{}
                           : Vector<T, N>::load(buffers[Buffer], offset(key, column));
  }

  template <int N, class Index>
  JAXOPS_FN void store(Key key, Index column, Array<V, N> totals) const {
    if (key == kNowhere) return;
    if constexpr (!kSame<T, Rounded>) {
#pragma unroll
      for (int i = 0; i < N; ++i) totals[i] = convert<Rounded>(totals[i]);
    }
    Vector<T, N>::store(buffers[Buffer], offset(key, column), totals);
  }

  template <int N, class Index>
  JAXOPS_FN void clear(Index offset) const {
    Vector<T, N>::store(buffers[Buffer], offset, Array<V, N>::filled(R::template start<V>()));
  }

  template <int N, class Index>
  JAXOPS_FN void pass_on(Key key, Index entry, Index columns, Index column,
                         const Array<V, N>& totals) const {
    if (column == 0) Vector<Key, 1>::store(buffers[NextKeys], entry, Array<Key, 1>{key});
    Vector<V, N>::store(buffers[NextTerms], entry * columns + column, totals);
  }
};

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Outputs>
struct Scatter;

template <class Spec, class... Inputs, class Out>
struct Scatter<Spec, List<Inputs...>, List<Out>> {
  using Index = typename Spec::Index;
  using Value = typename Out::Value;
  using Reducer = typename Out::Reducer;
  static constexpr int kWidth = Spec::kWidth, kVectors = Spec::kVectors;
  static constexpr Dims kEntries = Spec::kEntryDims, kColumns = Box<Spec>::kAll & ~kEntries;
  using Totals = Array<Value, kWidth>;
  using Key = decltype(Out{}.key(0u));
  using Base = decltype(Out{}.template base<kWidth>(0, 0u));

  struct Geometry {
    Box<Spec> space;
    Divisor<Index> vectors;  // Of one entry.
    u64 chunk;               // Its entries.
    u64 table;               // Its elements.
  };

  struct Batch {
    Key key[kVectors];
    Index place[kVectors];
  };

  void* const* buffers;
  const Geometry& geometry;

  // As in map.cuh, what lies past the end reads something else, so that no load waits for a branch.
  JAXOPS_FN Batch batch(Index first, Index end) const {
    Batch batch;
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      const Index position = first + p < end ? first + p : end - 1;
      batch.key[p] = Out{buffers}.key(position);
      batch.place[p] = Spec::kPermuted ? Out{buffers}.place(position) : position;
    }
    return batch;
  }

  template <class In>
  JAXOPS_FN auto load(Index entry, Index column) const {
    const auto& space = geometry.space;
    const Index offset = space.template offset<In::kAlong>(space.template point<kEntries>(entry)) +
                         space.template offset<In::kAlong>(space.template point<kColumns>(column));
    if constexpr (Access<Spec, In::kAlong>::kContiguous) {
      return In::template load<kWidth>(buffers, offset);
    } else {
      return Array<typename In::Value, kWidth>::filled(In::template load<1>(buffers, offset)[0]);
    }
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
    Batch next = batch(first, end);

    // Of the run so far.
    bool is_first = !is_alone;
    Key key = next.key[0];
    Base base = {};
    Totals totals = none;
    auto end_run = [&] {
      if (is_first) {
        out.pass_on(key, 2 * chunk, columns, column, totals);
      } else {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const Value start = Spec::kHasBase ? Value(base[i]) : Reducer::template start<Value>();
          totals[i] = Reducer::of(start, totals[i]);
        }
        out.store(key, column, totals);
      }
      is_first = false, totals = none;
    };

#pragma unroll 1
    for (Index at = first; at < end; at += kVectors) {
      // A batch's loads depend on its keys and places, which were asked for with the batch before.
      const Batch now = next;
      Arguments<Spec, Inputs...> values;
      Base bases[kVectors];
#pragma unroll
      for (int p = 0; p < kVectors; ++p) {
        ((values.template of<Inputs>()[p] = load<Inputs>(now.place[p], column)), ...);
        if constexpr (Spec::kHasBase) bases[p] = out.template base<kWidth>(now.key[p], column);
      }
      next = batch(at + kVectors, end);
      hardware::issue_loads();
#pragma unroll
      for (int p = 0; p < kVectors; ++p) {
        if (at + p >= end) break;
        if (now.key[p] != key) end_run(), key = now.key[p];
        if constexpr (Spec::kHasBase) base = bases[p];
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

template <class Spec, class Geometry, class = typename Spec::Outputs>
struct Clear;

template <class Spec, class Geometry, class Out>
struct Clear<Spec, Geometry, List<Out>> {
  void* const* buffers;
  const Geometry& geometry;

  JAXOPS_FN void run() const {
#pragma unroll
    for (int p = 0; p < Spec::kCleared; ++p) {
      u64 at =
          ((u64(blockIdx.x) * Spec::kCleared + p) * Spec::kThreads + threadIdx.x) * Out::kWidest;
      if (at + Out::kWidest <= geometry.table) {
        Out{buffers}.template clear<Out::kWidest>(at);
      } else {
        for (; at < geometry.table; ++at) Out{buffers}.template clear<1>(at);
      }
    }
  }
};

}  // namespace jaxops
