// A product's result, in the registers of a block's threads, as the tensor cores leave it.
//
// A warp has kSlabs slabs of 16 rows. Four neighbouring lanes, a quad, share two rows of each slab,
// and each has two neighbouring columns out of every eight.
#pragma once

#include "attention/arrays.cuh"

namespace jaxops::attention {

JAXOPS_FN u32 lane() { return threadIdx.x % 32; }

// Within the block, of the thread's rth row.
template <class Spec>
JAXOPS_FN int row_of(int r) {
  return threadIdx.x / 32 * 16 * Spec::kSlabs + lane() / 4 + 8 * r;
}

JAXOPS_FN f32 sum_in_quad(f32 x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

JAXOPS_FN f32 maximum_in_quad(f32 x) {
  x = maximum(x, __shfl_xor_sync(~0u, x, 1));
  return maximum(x, __shfl_xor_sync(~0u, x, 2));
}

template <class Spec, int Columns>
struct Fragment {
  static constexpr int kSlab = Columns / 2, kSize = Spec::kSlabs * kSlab;

  f32 x[kSize];

  JAXOPS_FN f32& operator[](int i) { return x[i]; }

  // Which of the thread's rows element i lies in, and the column of the first of its pair.
  static JAXOPS_FN constexpr int row(int i) { return i / kSlab * 2 + i / 2 % 2; }
  static JAXOPS_FN int column(int i) { return i % kSlab / 4 * 8 + lane() % 4 * 2; }

  JAXOPS_FN void hold() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) hardware::hold(x[i]);
  }

  // Writes the block's rows from `top` on. Each quad's store fills a whole sector of 32 bytes.
  template <class To>
  JAXOPS_FN void store(void* const* buffers, int batch, int top) {
    using T = typename To::Element;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      const int at = top + row_of<Spec>(row(i));
      const auto put = [&](int column, u32 low, u32 high) {
        if (at >= To::kLength || column >= To::kWidth) return;
        *reinterpret_cast<u64*>(To::address(buffers, batch, at, column)) = u64(high) << 32 | low;
      };
      if constexpr (!kHalf<T>) {
        put(column(i), bit_cast<u32>(x[i]), bit_cast<u32>(x[i + 1]));
      } else if (i % 8 < 4) {
        const u32 left = encode_pair<T>(x[i], x[i + 1]), right = encode_pair<T>(x[i + 4], x[i + 5]);
        const bool is_odd = lane() % 2;
        const u32 got = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
        put(column(i) + 6 * is_odd, is_odd ? got : left, is_odd ? right : got);
      }
    }
  }
};

// A fragment as the left operand of the next product, four words for each of its steps. No thread
// needs another's: in float32, a step only takes the right operand's rows in another order.
template <class Spec, int Columns>
struct Weights {
  using T = typename Spec::Element;
  static constexpr int kSteps = Columns * kBits<T> / 256, kSize = 4 * kSteps * Spec::kSlabs;

  u32 words[kSize];

  JAXOPS_FN explicit Weights(Fragment<Spec, Columns>& x) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (kHalf<T>) {
        words[i] = encode_pair<T>(x[2 * i], x[2 * i + 1]);
      } else {
        words[i] = hardware::to_tf32(x[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
      }
    }
  }

  JAXOPS_FN const u32* step(int slab, int k) const { return words + 4 * (slab * kSteps + k); }

  JAXOPS_FN void hold() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) hardware::hold(words[i]);
  }
};

}  // namespace jaxops::attention
