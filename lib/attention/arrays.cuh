// The arrays of an attention, in global memory. A score has three coordinates: its batch, which
// counts through sequences and heads; its query; and its key.
#pragma once

#include "attention/instructions.cuh"
#include "kernels/operand.cuh"

namespace jaxops::attention {

// One dimension among those that a coordinate counts through. The outermost has no Extent.
template <int Below, int Extent, i64 Stride>
struct Digit {
  static JAXOPS_FN i64 of(int n) {
    if constexpr (Extent != 0) return u32(n) / Below % Extent * Stride;
    return (Below == 1 ? n : int(u32(n) / Below)) * Stride;
  }
};

template <class... Each>
struct Digits {
  static JAXOPS_FN i64 of(int n) { return (Each::of(n) + ... + 0); }
};

// Stands for an array that nothing wants.
struct Absent {};

template <class Array>
constexpr bool kPresent = !kSame<Array, Absent>;

// A thread has its scores in pairs, which lie side by side along the queries or along the keys.
// `query` and `key` are those of the pair's first. Where a tile ends beyond the last of either,
// `is_edge` has them read the last one again.
struct Point {
  void* const* buffers;
  int batch, query, key;
  bool next_query = false, next_key = false, pairs_keys = false, is_edge = false;
};

template <class Spec>
JAXOPS_FN int query_of(Point at) {
  const int query = at.query + at.next_query;
  return at.is_edge && query >= Spec::kQueries ? Spec::kQueries - 1 : query;
}

template <class Spec>
JAXOPS_FN int key_of(Point at) {
  const int key = at.key + at.next_key;
  return at.is_edge && key >= Spec::kKeys ? Spec::kKeys - 1 : key;
}

// One that has an element for each score, or is broadcast. If it HasPairs, two keys' elements make
// one aligned word.
template <class Spec, int Buffer, class T, class Batch, class Query, class Key, bool HasPairs>
struct Array {
  using Word = Unsigned<kBits<T>>;

  static JAXOPS_FN Word* address(void* const* buffers, int batch, int query, int key) {
    return static_cast<Word*>(buffers[Buffer]) + Batch::of(batch) + Query::of(query) + Key::of(key);
  }

  static JAXOPS_FN Word* address(Point at) {
    return address(at.buffers, at.batch, query_of<Spec>(at), key_of<Spec>(at));
  }

  static JAXOPS_FN Register<T> load(Point at) {
    if (HasPairs && at.pairs_keys) {
      const int key = at.is_edge && at.key >= Spec::kKeys ? 0 : at.key;
      const Word* first = address(at.buffers, at.batch, query_of<Spec>(at), key);
      const auto pair =
          hardware::load_constant(reinterpret_cast<const Unsigned<2 * kBits<T>>*>(first));
      return decode<T>(pair >> at.next_key * kBits<T>);
    }
    return decode<T>(hardware::load_constant(address(at)));
  }

  static JAXOPS_FN void store(Point at, Register<T> value) { *address(at) = encode<T>(value); }
};

// Queries, keys, values and their like: [outer, Length, Inners, Width], where the batch gives the
// first and the third index. Width is a multiple of 8. The copy engine knows it by its Map.
template <int Buffer, int Map, class T, int Length, int Inners, int Width, class Outers,
          class Inner>
struct Matrix {
  using Element = T;
  static constexpr int kMap = Map, kLength = Length, kWidth = Width, kBytes = kBits<T> / 8;
  static constexpr int kPadded = (Width + 15) / 16 * 16;  // As products take it.

  static JAXOPS_FN int outer(int batch) { return Outers::of(batch); }
  static JAXOPS_FN int inner(int batch) { return Inner::of(batch); }

  static JAXOPS_FN u8* address(void* const* buffers, int batch, int row, int column) {
    const i64 before = (Outers::of(batch) * Length + row) * Inners + Inner::of(batch);
    return static_cast<u8*>(buffers[Buffer]) + (before * Width + column) * kBytes;
  }

  struct alignas(16) Eight {
    Unsigned<kBits<T>> words[8];

    JAXOPS_FN f32 operator[](int i) const { return decode<T>(words[i]); }
  };

  static JAXOPS_FN Eight load(void* const* buffers, int batch, int row, int column) {
    return *reinterpret_cast<const Eight*>(address(buffers, batch, row, column));
  }
};

// The kernel's second argument.
template <int Count>
struct TensorMaps {
  hardware::TensorMap at[Count];
};

}  // namespace jaxops::attention
