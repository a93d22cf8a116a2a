// Enough of CUDA for a host compiler to run the kernels' own source. A block's threads are fibers
// that take turns between barriers. It includes little, since each kernel compiles it again.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define JAXOPS_EMULATED
#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

// Virtual devices, and the blocks of a cluster, run on threads of their own. AddressSanitizer
// guards only plain statics.
#if defined(__SANITIZE_ADDRESS__) && !defined(EMULATE_CLUSTERS)
#define __shared__ static
#else
#define __shared__ static thread_local
#endif

struct Dimension {
  unsigned x;
};
__shared__ Dimension threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr unsigned kMostThreads = 1024, kStackBytes = 1 << 17;

// swapcontext makes a system call, which is most of a barrier's time, but ASan follows only that.
struct Context {
  ucontext_t slow;
  jmp_buf quick;
};

inline void Switch(Context& from, Context& to, bool started = true) {
#ifdef __SANITIZE_ADDRESS__
  swapcontext(&from.slow, &to.slow);
#else
  if (!_setjmp(from.quick)) started ? _longjmp(to.quick, 1) : void(setcontext(&to.slow));
#endif
}

struct Block {
  void (*body)(void**);
  void** arguments;
  Context scheduler, fiber[kMostThreads];
  unsigned barriers, finished;
  unsigned long long exchange[2][kMostThreads];
  char stack[kMostThreads][kStackBytes];
};
__shared__ Block* block;
__shared__ unsigned char* shared;  // The block's dynamic shared memory.

inline void RunFiber() {
  block->body(block->arguments);
  ++block->finished;
  Switch(block->fiber[threadIdx.x], block->scheduler);
}

inline void Resume(unsigned thread) {
  ucontext_t* fiber = &block->fiber[thread].slow;
  if (block->barriers == 0) {
    getcontext(fiber);
    fiber->uc_stack.ss_sp = block->stack[thread];
    fiber->uc_stack.ss_size = kStackBytes;
    makecontext(fiber, RunFiber, 0);
  }
  threadIdx.x = thread;
  Switch(block->scheduler, block->fiber[thread], block->barriers);
}

inline void RunBlock(unsigned threads) {
  block->barriers = block->finished = 0;
  Resume(0);
  if (block->finished) {  // The kernel has no barrier, so it needs no fibers.
    for (threadIdx.x = 1; threadIdx.x < threads; ++threadIdx.x) block->body(block->arguments);
    return;
  }
  for (unsigned thread = 1; thread < threads; ++thread) Resume(thread);
  while (block->finished == 0) {
    // The order alternates, so that a missing barrier shows as a wrong result.
    const bool backwards = ++block->barriers % 2;
    for (unsigned i = 0; i < threads; ++i) Resume(backwards ? threads - 1 - i : i);
  }
  if (block->finished != threads) abort();  // Some threads skipped a barrier.
}

struct Cluster {
  void (*body)(void**);
  void** arguments;
  unsigned blocks, threads, shared_bytes, size, started;
  pthread_barrier_t barrier;
  void* landmark[8];
};
__shared__ Cluster* cluster;

// Runs one block of each cluster.
inline void* RunBlocks(void* all) {
  cluster = static_cast<Cluster*>(all);
  const unsigned rank = __atomic_fetch_add(&cluster->started, 1, __ATOMIC_RELAXED);
  cluster->landmark[rank] = &threadIdx;
  block = static_cast<Block*>(malloc(sizeof(Block)));
  block->body = cluster->body;
  block->arguments = cluster->arguments;
  gridDim.x = cluster->blocks;
  if (posix_memalign(reinterpret_cast<void**>(&shared), 1024, cluster->shared_bytes)) abort();
  for (blockIdx.x = rank; blockIdx.x < gridDim.x; blockIdx.x += cluster->size) {
    memset(shared, 0xff, cluster->shared_bytes);
    RunBlock(cluster->threads);
  }
  free(shared);
  free(block);
  return nullptr;
}

inline void Launch(Cluster all) {
  pthread_t others[8];
  pthread_barrier_init(&all.barrier, nullptr, all.size);
  for (unsigned i = 1; i < all.size; ++i) pthread_create(&others[i], nullptr, RunBlocks, &all);
  RunBlocks(&all);
  for (unsigned i = 1; i < all.size; ++i) pthread_join(others[i], nullptr);
}

template <class Spec>
unsigned ClusterSize(const char* grid) {
  if constexpr (requires { Spec::kCluster; }) return strcmp(grid, "grid0") ? 1 : Spec::kCluster;
  return 1;
}

template <class Buffers, class Geometry>
void Call(void (*kernel)(Buffers, Geometry), void** arguments) {
  kernel(*static_cast<Buffers*>(arguments[0]), *static_cast<Geometry*>(arguments[1]));
}

}  // namespace emulator

// Defines a function that takes what cuLaunchKernel takes.
#define EMULATE(grid, kernel)                                                                    \
  extern "C" [[gnu::visibility("default")]] void grid(unsigned blocks, unsigned threads,         \
                                                      unsigned shared_bytes, void** arguments) { \
    emulator::Launch({[](void** each) { emulator::Call(kernel, each); }, arguments, blocks,      \
                      threads, shared_bytes, emulator::ClusterSize<jaxops::Spec>(#grid)});       \
  }

inline void __syncthreads() {
  emulator::Switch(emulator::block->fiber[threadIdx.x], emulator::block->scheduler);
}

// The kernels shuffle only where the whole block does.
template <class T>
T __shfl_xor_sync(unsigned, T value, unsigned apart) {
  auto* exchange = emulator::block->exchange[emulator::block->barriers % 2];
  memcpy(&exchange[threadIdx.x], &value, sizeof value);
  __syncthreads();
  memcpy(&value, &exchange[threadIdx.x ^ apart], sizeof value);
  return value;
}

// Stored exports call it.
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __float2int_rd(float x) {
  if (x != x) return 0;
  return x < -0x1p31f ? -0x7fffffff - 1 : x >= 0x1p31f ? 0x7fffffff : int(__builtin_floorf(x));
}

#define OVERLOAD(name)                      \
  template <class... Rest>                  \
  float name(float x, Rest... rest) {       \
    return __builtin_##name##f(x, rest...); \
  }                                         \
  template <class... Rest>                  \
  double name(double x, Rest... rest) {     \
    return __builtin_##name(x, rest...);    \
  }                                         \
  template <class... Rest>                  \
  float name##f(float x, Rest... rest) {    \
    return __builtin_##name##f(x, rest...); \
  }

// Those of CUDA's functions of floats that C has too.
OVERLOAD(acos)
OVERLOAD(acosh)
OVERLOAD(asin)
OVERLOAD(asinh)
OVERLOAD(atan)
OVERLOAD(atan2)
OVERLOAD(atanh)
OVERLOAD(cbrt)
OVERLOAD(ceil)
OVERLOAD(copysign)
OVERLOAD(cos)
OVERLOAD(cosh)
OVERLOAD(erf)
OVERLOAD(erfc)
OVERLOAD(exp)
OVERLOAD(exp10)
OVERLOAD(exp2)
OVERLOAD(expm1)
OVERLOAD(fabs)
OVERLOAD(fdim)
OVERLOAD(floor)
OVERLOAD(fma)
OVERLOAD(fmax)
OVERLOAD(fmin)
OVERLOAD(fmod)
OVERLOAD(hypot)
OVERLOAD(j0)
OVERLOAD(j1)
OVERLOAD(lgamma)
OVERLOAD(log)
OVERLOAD(log10)
OVERLOAD(log1p)
OVERLOAD(log2)
OVERLOAD(logb)
OVERLOAD(nearbyint)
OVERLOAD(nextafter)
OVERLOAD(pow)
OVERLOAD(remainder)
OVERLOAD(rint)
OVERLOAD(round)
OVERLOAD(sin)
OVERLOAD(sinh)
OVERLOAD(sqrt)
OVERLOAD(tan)
OVERLOAD(tanh)
OVERLOAD(tgamma)
OVERLOAD(trunc)

// Those that C lacks, by way of long double.
template <class F>
F sinpi(F x) {
  const long double whole = __builtin_rintl(x);
  const long double sine = __builtin_sinl((x - whole) * __builtin_acosl(-1));
  return x == whole && x - x == 0 ? x * 0 : __builtin_fmodl(whole, 2) ? -sine : sine;
}

template <class F>
F cospi(F x) {
  const long double shifted = 0.5L - __builtin_fabsl(__builtin_remainderl(x, 2));
  return sinpi(shifted) + 0;
}

template <class F>
F erfinv(F y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y / F(0) : __builtin_nan("");
  long double x = 0;  // Newton's method rises to it from here, since erf is concave.
  for (int i = 0; i < 64; ++i) {
    const long double gap =
        fabs(y) < 0.5 ? fabs(y) - __builtin_erfl(x) : __builtin_erfcl(x) - (1 - fabs(y));
    x += gap * __builtin_expl(x * x) * __builtin_sqrtl(__builtin_acosl(-1)) / 2;
  }
  return copysign(F(x), y);
}

// Where the GPU approximates, these err by as much as the PTX manual allows.
namespace jaxops::hardware {

inline float flush(float x) { return fabs(x) < 0x1p-126f ? copysign(0.0f, x) : x; }

inline double ulp(double x) { return __builtin_exp2(__builtin_logb(x) - 23); }

// The furthest float within `allowed` of `exact`, on a side that `argument` picks by a hash.
// Zeros, subnormals, infinities and NaN stay as they are.
inline float astray(double exact, double allowed, float argument) {
  if (!__builtin_isnormal(float(exact))) return exact;
  unsigned hash = __builtin_bit_cast(unsigned, argument) * 0x9e3779b1;
  hash = (hash ^ hash >> 15) * 0x9e3779b1;
  const float far = hash >> 31 ? exact + allowed : exact - allowed;
  return fabs(far - exact) > allowed ? __builtin_nextafterf(far, exact) : far;
}

inline float log2(float x) {
  const double exact = __builtin_log2(x);
  return astray(exact, 0x1p-22 * fmax(fabs(exact), 1.0), x);
}

inline float log2_ftz(float x) { return log2(flush(x)); }

// The kernels rely on whole numbers being exact, as they are on the GPU.
inline float exp2_ftz(float x) {
  const double exact = __builtin_exp2(x);
  return flush(x == rint(x) ? exact : astray(exact, 2 * ulp(exact), x));
}

inline float reciprocal_ftz(float x) {
  const double exact = 1.0 / flush(x);
  return flush(astray(exact, ulp(exact), x));
}

inline float sqrt(float x) {
  const double exact = __builtin_sqrt(x);
  return astray(exact, 0x1p-23 * exact, x);
}

inline float divide(float a, float b) {
  const double exact = double(a) / b;
  return astray(exact, 2 * ulp(exact), b);
}

template <class F>
F once(F x) {
  return x;
}
inline void pin(float&) {}
inline void issue_loads() {}
inline void prefetch(const void* at) { (void)*static_cast<const volatile char*>(at); }
template <class Word>
void forget(Word&) {}

inline void open_mailbox(unsigned long long&) {}

inline void meet_cluster() {
  __syncthreads();
  if (threadIdx.x == 0) pthread_barrier_wait(&emulator::cluster->barrier);
  __syncthreads();
}

// Each thread's variables lie at the same distances from each other.
template <class Word>
void send(unsigned block, Word& to, Word word, Word&) {
  const auto apart = size_t(emulator::cluster->landmark[block]) - size_t(&threadIdx);
  *reinterpret_cast<Word*>(size_t(&to) + apart) = word;
}

inline void receive(unsigned long long&, unsigned, unsigned) { meet_cluster(); }

template <class Word>
Word load_with_line(const Word* from) {
  return *from;
}

inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_f16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

}  // namespace jaxops::hardware

inline double rsqrt(double x) { return 1 / __builtin_sqrt(x); }

inline float rsqrt(float x) {
  const double exact = rsqrt(double(x));
  return jaxops::hardware::astray(exact, __builtin_exp2(-22.9) * exact, x);
}

#include "attention.h"
