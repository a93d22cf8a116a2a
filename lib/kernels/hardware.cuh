// The instructions that C++ cannot spell. Device code includes no CUDA header, so that NVRTC alone
// compiles it; the tests' emulator supplies its own versions of the JAXOPS_EMULATED section.
#pragma once

#define JAXOPS_FN __device__ __forceinline__

namespace jaxops {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

template <class To, class From>
JAXOPS_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

namespace hardware {

#ifndef JAXOPS_EMULATED

#define JAXOPS_UNARY(name, instruction)             \
  JAXOPS_FN f32 name(f32 x) {                       \
    f32 y;                                          \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }

// Approximations, good to about 2**-22. The `ftz` ones read and write subnormals as zero.
JAXOPS_UNARY(log2, "lg2.approx.f32")
JAXOPS_UNARY(log2_ftz, "lg2.approx.ftz.f32")
JAXOPS_UNARY(exp2_ftz, "ex2.approx.ftz.f32")  // Exact for whole numbers.
JAXOPS_UNARY(reciprocal_ftz, "rcp.approx.ftz.f32")
JAXOPS_UNARY(sqrt, "sqrt.approx.f32")

// Within 2 ulp over the whole range, with no branch.
JAXOPS_FN f32 divide(f32 a, f32 b) {
  f32 quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

// x itself, but the compiler may not take apart the work that made it, to move it into branches.
JAXOPS_FN f32 once(f32 x) {
  asm("" : "+f"(x));
  return x;
}

JAXOPS_FN u32 once(u32 x) {
  asm("" : "+r"(x));
  return x;
}

JAXOPS_FN f64 once(f64 x) {
  asm("" : "+d"(x));
  return x;
}

// Makes x a new value from here on, so that no work on it is moved across this point. Grids have
// one dimension, so blockIdx.y is a zero that neither stage of the compiler can see through.
JAXOPS_FN void pin(f32& x) {
  u32 bits = bit_cast<u32>(x);
  asm volatile("xor.b32 %0, %0, %1;" : "+r"(bits) : "r"(blockIdx.y));
  x = bit_cast<f32>(bits);
}

// Keeps the loads before this ahead of the work after it. Otherwise the compiler mixes them, to
// save registers, and a load waits for the one before. The instruction only ticks a profiler's
// counter.
JAXOPS_FN void issue_loads() { asm volatile("pmevent 0;" ::: "memory"); }

// From here on the compiler knows nothing of what it has made from the word, or loaded so far.
template <class Word>
JAXOPS_FN void forget(Word& word) {
  if constexpr (sizeof word == 4) asm volatile("" : "+r"(word)::"memory");
  if constexpr (sizeof word == 2) asm volatile("" : "+h"(word)::"memory");
}

// A mailbox, in shared memory, counts the bytes that the blocks of a cluster send to this one. A
// barrier would wait for every store to global memory, too. No plan uses these before sm_90.
JAXOPS_FN u32 in_shared(const void* address) { return __cvta_generic_to_shared(address); }

JAXOPS_FN void open_mailbox(u64& mailbox) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                   in_shared(&mailbox))
               : "memory");
}

JAXOPS_FN void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Writes to the same place in the shared memory of another block.
JAXOPS_FN void send(u32 block, u64& to, u64 word, u64& mailbox) {
  asm volatile(
      "{ .reg .u32 to, box; mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 box, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u64 [to], %3, [box]; }" ::"r"(
          in_shared(&to)),
      "r"(in_shared(&mailbox)), "r"(block), "l"(word)
      : "memory");
}

// `parity` is that of the number of times that the mailbox has been used. Other blocks have
// written what it counts, so the wait acquires at the cluster's scope, and not only the block's.
JAXOPS_FN void receive(u64& mailbox, u32 bytes, u32 parity) {
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(in_shared(&mailbox)),
        "r"(bytes)
        : "memory");
  }
  for (u32 done = 0; !done;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(in_shared(&mailbox)), "r"(parity)
        : "memory");
  }
}

// A load from global memory that brings its whole 128-byte line into the L2 cache.
JAXOPS_FN u16 load_with_line(const u16* from) {
  u16 word;
  asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=h"(word) : "l"(from));
  return word;
}

JAXOPS_FN u32 load_with_line(const u32* from) {
  u32 word;
  asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}

JAXOPS_FN void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

JAXOPS_FN f32 from_f16(u16 bits) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

JAXOPS_FN u16 to_f16(f32 x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#endif

// IEEE 754's maximum and minimum: NaN propagates, and -0 is below +0.
template <class Bits, class F>
JAXOPS_FN F maximum_by_comparison(F a, F b) {
  if (a == b) return bit_cast<F>(bit_cast<Bits>(a) & bit_cast<Bits>(b));
  return a > b || a != a ? a : b;
}

JAXOPS_FN f64 maximum(f64 a, f64 b) { return maximum_by_comparison<u64>(a, b); }
JAXOPS_FN f64 minimum(f64 a, f64 b) { return -maximum(-a, -b); }

#if __CUDA_ARCH__ >= 800

#define JAXOPS_BINARY(Result, constraint, name, instruction)          \
  JAXOPS_FN Result name(f32 a, f32 b) {                               \
    Result y;                                                         \
    asm(instruction " %0, %2, %1;" : constraint(y) : "f"(a), "f"(b)); \
    return y;                                                         \
  }

JAXOPS_BINARY(f32, "=f", maximum, "max.NaN.f32")
JAXOPS_BINARY(f32, "=f", minimum, "min.NaN.f32")
// Two values rounded into one word, the first in its low half.
JAXOPS_BINARY(u32, "=r", to_f16_pair, "cvt.rn.f16x2.f32")
JAXOPS_BINARY(u32, "=r", to_bf16_pair, "cvt.rn.bf16x2.f32")

#else

JAXOPS_FN f32 maximum(f32 a, f32 b) { return maximum_by_comparison<u32>(a, b); }
JAXOPS_FN f32 minimum(f32 a, f32 b) { return -maximum(-a, -b); }

JAXOPS_FN u32 to_bf16(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties go to even.
}

JAXOPS_FN u32 to_f16_pair(f32 a, f32 b) { return to_f16(a) | u32(to_f16(b)) << 16; }
JAXOPS_FN u32 to_bf16_pair(f32 a, f32 b) { return to_bf16(a) | to_bf16(b) << 16; }

#endif

#if __CUDA_ARCH__ >= 890

JAXOPS_BINARY(u16, "=h", to_e4m3_pair, "cvt.rn.satfinite.e4m3x2.f32")
JAXOPS_BINARY(u16, "=h", to_e5m2_pair, "cvt.rn.satfinite.e5m2x2.f32")

#endif

// Copies that run in the background, in groups. Where the GPU does not allow that, they are done at
// once.
#if __CUDA_ARCH__ >= 800

template <int Bytes>
JAXOPS_FN void copy_to_shared(void* to, const void* from) {
  const u32 address = __cvta_generic_to_shared(to);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(Bytes)
                 : "memory");
  }
}

JAXOPS_FN void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
JAXOPS_FN void await_all_but_last_copies() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }
JAXOPS_FN void await_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

#else

template <int Bytes>
JAXOPS_FN void copy_to_shared(void* to, const void* from) {
  struct alignas(Bytes) Vector {
    u32 word[Bytes / 4];
  };
  *static_cast<Vector*>(to) = *static_cast<const Vector*>(from);
}

JAXOPS_FN void commit_copies() {}
JAXOPS_FN void await_all_but_last_copies() {}
JAXOPS_FN void await_copies() {}

#endif

}  // namespace hardware
}  // namespace jaxops
