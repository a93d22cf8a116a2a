// The two products, each in two ways: by warps with mma.sync, and by Hopper's warpgroups.
//
//   multiply(c, a, b)   c = a b', of a block's rows a with a tile's rows b
//   accumulate(c, w, b)       c += w b
//   await_but<n>(...)  all but the last n products are done, and these registers may be used again
#pragma once

#include "attention/fragment.cuh"
#include "attention/tile.cuh"

namespace jaxops::attention {

template <class Spec>
struct WarpProducts {
  using T = typename Spec::Element;

  template <bool Transposed = false>
  static JAXOPS_FN void load(u32 (&words)[4], const u8* row) {
    hardware::load_matrices<Transposed>(words, row);
    if constexpr (!kHalf<T>) {
#pragma unroll
      for (u32& word : words) word = hardware::to_tf32(bit_cast<f32>(word));
    }
  }

  template <class C, class A, class B>
  JAXOPS_FN void multiply(C& c, A a, B b) const {
    const int top = threadIdx.x / 32 * 16 * Spec::kSlabs;
    c = {};
#pragma unroll
    for (int k = 0; k < A::kChunks; k += 2) {
      u32 left[Spec::kSlabs][4], right[4];
#pragma unroll
      for (int s = 0; s < Spec::kSlabs; ++s) {
        load(left[s], a.chunk(top + 16 * s + lane() % 16, k + lane() / 16));
      }
#pragma unroll
      for (int n = 0; n < B::kRows; n += 16) {
        load(right, b.chunk(n + lane() % 8 + lane() / 16 * 8, k + lane() / 8 % 2));
#pragma unroll
        for (int s = 0; s < Spec::kSlabs; ++s) twice(&c[s * C::kSlab + n / 2], left[s], right);
      }
    }
  }

  template <class C, class W, class B>
  JAXOPS_FN void accumulate(C& c, W& w, B b) const {
#pragma unroll
    for (int k = 0; k < W::kSteps; ++k) {
#pragma unroll
      for (int n = 0; n < B::Matrix::kPadded; n += 16) {
        u32 right[4];
        if constexpr (kHalf<T>) {
          load<true>(right, b.chunk(16 * k + lane() % 16, n / 8 + lane() / 16));
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const u8* chunk =
                b.chunk(8 * k + lane() % 4 * 2 + i % 2, n / 4 + i / 2 * 2 + lane() / 16);
            right[i] = hardware::to_tf32(reinterpret_cast<const f32*>(chunk)[lane() / 4 % 4]);
          }
        }
#pragma unroll
        for (int s = 0; s < Spec::kSlabs; ++s) twice(&c[s * C::kSlab + n / 2], w.step(s, k), right);
      }
    }
  }

  template <int Products, class... Registers>
  JAXOPS_FN void await_but(Registers&...) const {}

 private:
  static JAXOPS_FN void twice(f32* c, const u32* left, const u32* right) {
    hardware::mma<T>(c, left, right[0], right[1]);
    hardware::mma<T>(c + 4, left, right[2], right[3]);
  }
};

template <class Spec>
struct WarpgroupProducts {
  using T = typename Spec::Element;

  const u32 top = Spec::kThreads > 128 ? threadIdx.x / 128 * 64 : 0;

  template <class C, class A, class B>
  JAXOPS_FN void multiply(C& c, A a, B b) const {
    const u32 left = place(a.start + 128 * top, 16), right = place(b.start, 16);
    hardware::open_products();
#pragma unroll
    for (int k = 0; k < A::kChunks; k += 2) {
      hardware::Wgmma<T, B::kRows>::multiply(
          c.x, descriptor(left + k / 8 * A::kPanelBytes / 16 + k % 8),
          descriptor(right + k / 8 * B::kPanelBytes / 16 + k % 8), k != 0);
    }
    hardware::commit_products();
  }

  template <class C, class W, class B>
  JAXOPS_FN void accumulate(C& c, W& w, B b) const {
    const u32 right = place(b.start, B::kPanelBytes);
    c.hold(), w.hold();
    hardware::open_products();
#pragma unroll
    for (int k = 0; k < W::kSteps; ++k) {
      hardware::Wgmma<T, B::Matrix::kPadded>::accumulate(c.x, w.step(0, k),
                                                         descriptor(right + k * 128));
    }
    hardware::commit_products();
  }

  template <int Products, class... Registers>
  JAXOPS_FN void await_but(Registers&... registers) const {
    hardware::await_products_but<Products>();
    (registers.hold(), ...);
  }

 private:
  // The address and the distance between panels, in units of 16 bytes.
  static JAXOPS_FN u32 place(const u8* start, u32 panel_bytes) {
    return hardware::uniform((hardware::in_shared(start) & 0x3ffff) / 16 | panel_bytes / 16 << 16);
  }

  // It adds the distance between eight rows and the next, and bit 62, which names the swizzle.
  static JAXOPS_FN u64 descriptor(u32 place) { return place | u64(1024 / 16) << 32 | 1ull << 62; }
};

// A plan for Hopper may meet a newer card beside one.
template <class Spec>
using Products =
    If<Spec::kWarpgroups && hardware::kHasWgmma, WarpgroupProducts<Spec>, WarpProducts<Spec>>;

}  // namespace jaxops::attention
