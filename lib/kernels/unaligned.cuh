// Moves a vector at any address, as XLA's slices need, and touches no byte outside it.
//
// Wherever a vector of n words starts, it holds n - 1 aligned ones. Those move whole, and only the
// four bytes around them move singly: `head` bytes before, and the rest after.
#pragma once

#include "kernels/hardware.cuh"

#ifdef JAXOPS_UNALIGNED

namespace jaxops::unaligned {

template <int N>
struct Words {
  u32 word[N];
};

// The 32 bits that start `bytes` into two consecutive words. `bytes` is from 0 to 4.
JAXOPS_FN u32 window(u32 low, u32 high, u32 bytes) { return (u64(high) << 32 | low) >> 8 * bytes; }

// It has no branch, so that a thread's loads are all in flight at once.
template <class Vector>
JAXOPS_FN Vector load(const u8* from) {
  constexpr int kInner = int(sizeof(Vector) / 4) - 1;
  if constexpr (kInner < 1) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
  } else {
    const u32 head = -u64(from) % 4;
    u32 ends = 0;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) ends |= u32(from[i < head ? i : 4 * kInner + i]) << 8 * i;
    Words<kInner + 1> words;
    u32 low = window(0, ends, head);
#pragma unroll
    for (int i = 0; i <= kInner; ++i) {
      const u32 high = i < kInner ? reinterpret_cast<const u32*>(from + head)[i] : ends >> 8 * head;
      words.word[i] = window(low, high, 4 - head);
      low = high;
    }
    return bit_cast<Vector>(words);
  }
}

template <class Vector>
JAXOPS_FN void store(u8* to, const Vector& vector) {
  constexpr int kInner = int(sizeof(Vector) / 4) - 1;
  if constexpr (kInner < 1) {
    // With no test of the address: NVRTC 13.0 would merge the two cases into the aligned one.
    memcpy(to, &vector, sizeof vector);
  } else if (u64(to) % alignof(Vector) == 0) {  // As most results are, whatever the operands.
    *reinterpret_cast<Vector*>(to) = vector;
  } else {
    const u32 head = -u64(to) % 4;
    const auto words = bit_cast<Words<kInner + 1>>(vector);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      to[i < head ? i : 4 * kInner + i] = (i < head ? words.word[0] : words.word[kInner]) >> 8 * i;
    }
#pragma unroll
    for (int i = 0; i < kInner; ++i) {
      reinterpret_cast<u32*>(to + head)[i] = window(words.word[i], words.word[i + 1], head);
    }
  }
}

}  // namespace jaxops::unaligned

#endif
