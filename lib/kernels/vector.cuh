// Loads and stores of one element, and of a vector: consecutive elements that move together.
#pragma once

#include "kernels/types.cuh"
#include "kernels/unaligned.cuh"

namespace jaxops {

template <class T, int N>
struct Array {
  T element[N];

  JAXOPS_FN T& operator[](int i) { return element[i]; }
  JAXOPS_FN const T& operator[](int i) const { return element[i]; }

  static JAXOPS_FN Array filled(T value) {
    Array elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = value;
    return elements;
  }
};

// The memory of N elements. Masks fill each byte from its low bits up, as XLA packs them.
template <class T, int N>
struct Vector {
  static constexpr int kWordBits = kBits<T> == 64 ? 64 : kBits<T> * N < 32 ? kBits<T> * N : 32;
  static constexpr int kPerWord = kWordBits / kBits<T>;
  static constexpr int kWords = N / kPerWord;
  static constexpr int kBytes = (kBits<T> * N + 7) / 8;
  using Word = Unsigned<kWordBits>;

  struct alignas(kBytes < 16 ? kBytes : 16) Words {
    Word word[kWords];
  };

  Words words;
  int skipped;  // The bits of its byte before a vector of less than a byte.

  JAXOPS_FN Register<T> operator[](int i) const {
    return decode<T>(words.word[i / kPerWord] >> (skipped + i % kPerWord * kBits<T>));
  }

  // `offset` counts elements, and is a multiple of N.
  template <class Index>
  static JAXOPS_FN u8* address(void* array, Index offset) {
    if constexpr (kBits<T> < 8) {
      return static_cast<u8*>(array) + offset / (8 / kBits<T>);
    } else {
      return static_cast<u8*>(array) + u64(offset) * (kBits<T> / 8);
    }
  }

  // Where a vector of less than a byte starts in its byte.
  template <class Index>
  static JAXOPS_FN int first_bit(Index offset) {
    return kWordBits < 8 ? u32(offset) * kBits<T> % 8 : 0;
  }

  // Moves most of a `rise`, which is to be added to the offset, into the address. There a constant
  // becomes part of the instruction, so that vectors at fixed distances share their arithmetic.
  template <class Index>
  static JAXOPS_FN void* raise(void* array, Index& offset, Index rise) {
    const Index within_byte = rise % (kBits<T> < 8 ? 8 / kBits<T> : 1);
    offset += within_byte;
    return address(array, rise - within_byte);
  }

  template <class Index>
  static JAXOPS_FN Vector load(void* array, Index offset, Index rise = 0) {
    array = raise(array, offset, rise);
    Words words;
#ifdef JAXOPS_UNALIGNED
    words = unaligned::load<Words>(address(array, offset));
#else
    words = *reinterpret_cast<const Words*>(address(array, offset));
#endif
    return {words, first_bit(offset)};
  }

  // The same, from global memory whose neighbouring vectors are wanted too. A warp's narrow vectors
  // fill only part of a line, and the next warp would have to ask memory for the rest.
  template <class Index>
  static JAXOPS_FN Vector stream(void* array, Index offset, Index rise) {
#ifndef JAXOPS_UNALIGNED
    if constexpr (kBits<T> >= 8 && (kBytes == 2 || kBytes == 4)) {
      array = raise(array, offset, rise);
      return {hardware::load_with_line(reinterpret_cast<Word*>(address(array, offset))), 0};
    }
#endif
    return load(array, offset, rise);
  }

  template <class Index, class Value>
  static JAXOPS_FN void store(void* array, Index offset, const Array<Value, N>& elements) {
    Words words = {};
    if constexpr ((kHalf<T> || kFloat8<T>) && N > 1) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const u32 pair = encode_pair<T>(f32(elements[i]), f32(elements[i + 1]));
        words.word[i / kPerWord] |= pair << i % kPerWord * kBits<T>;
      }
    } else if constexpr (kBits<T> < 8) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        words.word[i / kPerWord] += elements[i] << i % kPerWord * kBits<T>;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        words.word[i / kPerWord] |= Word(encode<T>(Register<T>(elements[i])))
                                    << i % kPerWord * kBits<T>;
      }
    }
    if constexpr (kWordBits < 8) {
      // Part of a byte: one thread must store all of the byte's parts, in order.
      const int skipped = first_bit(offset);
      if (skipped) words.word[0] = *address(array, offset) | words.word[0] << skipped;
    }
    put(array, offset, words);
  }

  template <class Index>
  static JAXOPS_FN void put(void* array, Index offset, const Words& words) {
#ifdef JAXOPS_UNALIGNED
    unaligned::store(address(array, offset), words);
#else
    *reinterpret_cast<Words*>(address(array, offset)) = words;
#endif
  }
};

}  // namespace jaxops
