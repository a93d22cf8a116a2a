// The instructions of the tensor cores and of the copy engine. The tests' emulator supplies its own
// versions of the JAXOPS_EMULATED section, in which the whole block must meet at each one that
// waits or that exchanges values.
#pragma once

#include "kernels/types.cuh"

namespace jaxops::hardware {

// The driver's description of an array, for the copy engine.
struct alignas(64) TensorMap {
  u64 words[16];
};

// A warpgroup's product of 64 rows by N columns. Its instruction names each register, so
// jaxops/cuda/attention/wgmma.py spells it out for the sizes that a kernel has.
template <class T, int N>
struct Wgmma;

#ifndef JAXOPS_EMULATED

JAXOPS_FN u8* dynamic_shared() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

JAXOPS_FN u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
JAXOPS_FN bool any_in_block(bool vote) { return __syncthreads_or(vote); }

// x, which the compiler then knows to be the same throughout the warp.
JAXOPS_FN u32 uniform(u32 x) { return __shfl_sync(~0u, x, 0); }

// The compiler may take it that no store changes what this reads, and so read it only once.
template <class Word>
JAXOPS_FN Word load_constant(const Word* from) {
  If<sizeof(Word) == 8, u64, u32> word;
  if constexpr (sizeof(Word) == 1) asm("ld.global.nc.u8 %0, [%1];" : "=r"(word) : "l"(from));
  if constexpr (sizeof(Word) == 2) asm("ld.global.nc.u16 %0, [%1];" : "=r"(word) : "l"(from));
  if constexpr (sizeof(Word) == 4) asm("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(from));
  if constexpr (sizeof(Word) == 8) asm("ld.global.nc.u64 %0, [%1];" : "=l"(word) : "l"(from));
  return word;
}

// Ties a register to this place among the instructions that run in the background.
JAXOPS_FN void hold(f32& x) { asm volatile("" : "+f"(x)::"memory"); }
JAXOPS_FN void hold(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// Four matrices of 8 rows of 16 bytes. Each lane names one row, and gets a word of each matrix.
template <bool Transposed>
JAXOPS_FN void load_matrices(u32 (&to)[4], const u8* row) {
#define JAXOPS_LDMATRIX(option)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
               : "r"(in_shared(row))                                                     \
               : "memory")
  if constexpr (Transposed) {
    JAXOPS_LDMATRIX(".trans");
  } else {
    JAXOPS_LDMATRIX("");
  }
}

#if __CUDA_ARCH__ >= 800

// Tensor cores drop the last 13 bits of a float32.
JAXOPS_FN u32 to_tf32(f32 x) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return bits;
}

// A warp's product of 16 rows by 8 columns, over 32 bytes of each. It adds to c.
template <class T>
JAXOPS_FN void mma(f32* c, const u32* a, u32 b0, u32 b1) {
#define JAXOPS_MMA(shape, type)                                    \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, bf16>) {
    JAXOPS_MMA("m16n8k16", "bf16");
  } else if constexpr (kSame<T, f16>) {
    JAXOPS_MMA("m16n8k16", "f16");
  } else {
    JAXOPS_MMA("m16n8k8", "tf32");
  }
}

// Starts to copy 16 bytes, or to write zeros.
JAXOPS_FN void copy_or_clear(u8* to, const u8* from, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(in_shared(to)), "l"(from),
               "r"(copies ? 16 : 0)
               : "memory");
}

#else  // An export may meet a card that is older than these. It then runs slowly.

JAXOPS_FN u32 to_tf32(f32 x) { return bit_cast<u32>(x); }

struct Four {
  f32 x[4];
};

template <class T>
__device__ __noinline__ Four mma_by_shuffles(Four c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0,
                                             u32 b1) {
  const u32 a[] = {a0, a1, a2, a3}, b[] = {b0, b1}, lane = threadIdx.x % 32;
  for (int t = 0; t < 4; ++t) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 x = __shfl_sync(~0u, a[i / 2], lane / 4 * 4 + t);
      const u32 y = __shfl_sync(~0u, b[i / 4], (lane % 4 * 2 + i % 2) * 4 + t);
      c.x[i % 4] += decode<T>(x) * decode<T>(y);
      if constexpr (kHalf<T>) c.x[i % 4] += decode<T>(x >> 16) * decode<T>(y >> 16);
    }
  }
  return c;
}

template <class T>
JAXOPS_FN void mma(f32* c, const u32* a, u32 b0, u32 b1) {
  const Four sum = mma_by_shuffles<T>({c[0], c[1], c[2], c[3]}, a[0], a[1], a[2], a[3], b0, b1);
  memcpy(c, &sum, sizeof sum);
}

JAXOPS_FN void copy_or_clear(u8* to, const u8* from, bool copies) {
  *reinterpret_cast<uint4*>(to) = copies ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

#endif

// A barrier in shared memory ends a phase when so many threads have arrived, and so many bytes.
JAXOPS_FN void open_barrier(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(
                   in_shared(barrier)),
               "r"(arrivals)
               : "memory");
}

JAXOPS_FN void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(in_shared(barrier)) : "memory");
}

JAXOPS_FN void arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(in_shared(barrier)),
               "r"(bytes)
               : "memory");
}

// Those threads that are `concerned` wait for the end of a phase of this parity.
JAXOPS_FN void await_phase(u64* barrier, u32 parity, bool concerned = true) {
  if (!concerned) return;
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
      "@!p bra again; }" ::"r"(in_shared(barrier)),
      "r"(parity)
      : "memory");
}

// Copies a box of 128 bytes a row, swizzled, and writes zeros for what lies outside the array.
JAXOPS_FN void copy_box(u8* to, const TensorMap* map, int column, int inner, int row, int outer,
                        u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(in_shared(to)),
      "l"(map), "r"(column), "r"(inner), "r"(row), "r"(outer), "r"(in_shared(barrier))
      : "memory");
}

JAXOPS_FN void copy_bytes(u8* to, const u8* from, u32 bytes, u64* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(in_shared(to)),
      "l"(from), "r"(bytes), "r"(in_shared(barrier))
      : "memory");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

JAXOPS_FN void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JAXOPS_FN void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Groups>
JAXOPS_FN void await_products_but() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Groups) : "memory");
}

#endif

}  // namespace jaxops::hardware
