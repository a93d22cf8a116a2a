// What lib/attention/instructions.cuh has in PTX, as the PTX manual describes it.
//
// A warpgroup's product is done only when it is awaited, and a bulk copy first spoils its target
// and fills it only when that is awaited. So a missing wait shows as a wrong result.
#pragma once

#define __grid_constant__

inline void __syncwarp() {}

namespace emulator {

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;

// What the handler puts in place of the driver's tensor map. See `Tensor` in runtime/record.h.
struct Tensor {
  const u8* address;
  u64 element_bytes, extents[4], rows;
};

struct Copy {
  u64* barrier;
  u8* to;
  Tensor box;  // With no rows, it is `element_bytes` plain bytes.
  int corner[4];
};

struct Barrier {
  u64 phase : 1, arrivals : 15, pending : 16, bytes : 32;
};

struct Product {
  void (*run)(const Product&);
  float* c;
  u64 a, b;
  u32 words[4][4];  // Of a left operand in registers: those of the thread's quad.
  bool adds;
  int group;
};

struct Background {
  Copy copies[256];
  Product products[384][48];
  int copy_count, product_counts[384], groups[384];
  u64 posted[2][384][4];
};
inline thread_local Background* background;

inline Background& Pending() {
  if (!background) background = static_cast<Background*>(calloc(1, sizeof(Background)));
  return *background;
}

// Posts a thread's value, and returns all that its warp has posted.
template <class T>
auto Exchange(const T& value) {
  static_assert(sizeof value <= 32);
  auto* posted = Pending().posted[block->barriers % 2];
  memcpy(posted[threadIdx.x], &value, sizeof value);
  __syncthreads();
  return [warp = posted + threadIdx.x / 32 * 32](int lane) -> const T& {
    return *reinterpret_cast<const T*>(warp[lane]);
  };
}

inline u32 Swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

inline u32 BytesOf(const Tensor& box) { return box.rows ? 128 * box.rows : box.element_bytes; }

inline void Complete(const Copy& copy) {
  const auto& [address, size, extents, rows] = copy.box;
  if (!rows) memcpy(copy.to, address, size);
  for (u32 at = 0; at < 128 * rows; at += 16) {
    const u64 column = copy.corner[0] + at % 128 / size, row = copy.corner[2] + at / 128;
    const u64 before = (copy.corner[3] * extents[2] + row) * extents[1] + copy.corner[1];
    u8* to = shared + Swizzled(copy.to - shared + at);
    memset(to, 0, 16);
    if (column < extents[0] && row < extents[2]) {
      memcpy(to, address + (before * extents[0] + column) * size, 16);
    }
  }
}

inline void Settle(Barrier& barrier) {
  if (!barrier.pending && !barrier.bytes) barrier.phase ^= 1, barrier.pending = barrier.arrivals;
}

inline void Start(const Copy& copy) {
  if (Pending().copy_count == 256 || (copy.to - shared) % (copy.box.rows ? 1024 : 16)) abort();
  memset(copy.to, 0xff, BytesOf(copy.box));
  Pending().copies[Pending().copy_count++] = copy;
}

inline void Start(Product product) {
  product.group = Pending().groups[threadIdx.x];
  int& count = Pending().product_counts[threadIdx.x];
  if (count == 48) abort();
  Pending().products[threadIdx.x][count++] = product;
}

}  // namespace emulator

namespace jaxops {

struct f16;
struct bf16;

namespace hardware {

struct TensorMap;
constexpr bool kHasWgmma = true;

inline unsigned char* dynamic_shared() { return emulator::shared; }
inline unsigned in_shared(const unsigned char* address) { return address - emulator::shared; }
inline unsigned uniform(unsigned x) { return x; }

inline unsigned ballot(bool vote) {
  const auto votes = emulator::Exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes(lane)) << lane;
  return bits;
}

inline bool any_in_block(bool vote) {
  const auto votes = emulator::Exchange(vote);
  bool any = false;
  for (unsigned t = 0; t < emulator::cluster->threads; ++t) any |= votes(t - threadIdx.x / 32 * 32);
  return any;
}

template <class Word>
Word load_constant(const Word* from) {
  if (size_t(from) % sizeof(Word)) abort();
  return *from;
}

template <class Word>
void hold(Word&) {}

inline unsigned to_tf32(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fffe000 : bits + 0x1000 & ~0x1fffu;
}

// Element i of a word, as a tensor core reads it.
template <class T>
[[gnu::always_inline]] inline float factor(unsigned word, int i) {
  if constexpr (__is_same(T, f16)) return from_f16(word >> 16 * i);
  return __builtin_bit_cast(float, __is_same(T, bf16) ? word >> 16 * i << 16 : word & ~0x1fffu);
}

template <class T>
[[gnu::always_inline]] inline float dot(unsigned a, unsigned b) {
  const float first = factor<T>(a, 0) * factor<T>(b, 0);
  return __is_same(T, float) ? first : first + factor<T>(a, 1) * factor<T>(b, 1);
}

template <bool Transposed>
void load_matrices(unsigned (&to)[4], const unsigned char* row) {
  if (size_t(row) % 16) abort();
  const auto rows = emulator::Exchange(row);
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  for (int m = 0; m < 4; ++m) {
    const auto half = [&](int i) -> unsigned {
      const int own = 2 * member + i;
      return reinterpret_cast<const unsigned short*>(
          rows(8 * m + (Transposed ? own : group)))[Transposed ? group : own];
    };
    to[m] = half(0) | half(1) << 16;
  }
}

template <class T>
void mma(float* c, const unsigned* a, unsigned b0, unsigned b1) {
  struct Operands {
    unsigned a[4], b[2];
  };
  const auto lanes = emulator::Exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    for (int t = 0; t < 4; ++t) {
      const Operands &left = lanes(4 * group + t), &right = lanes(4 * (2 * member + i % 2) + t);
      c[i] += dot<T>(left.a[i / 2], right.b[0]) + dot<T>(left.a[2 + i / 2], right.b[1]);
    }
  }
}

inline void copy_or_clear(unsigned char* to, const unsigned char* from, bool copies) {
  if ((size_t(to) | size_t(from)) % 16) abort();
  copies ? memcpy(to, from, 16) : memset(to, 0, 16);
}

inline emulator::Barrier& state_of(unsigned long long* barrier) {
  return *reinterpret_cast<emulator::Barrier*>(barrier);
}

inline void open_barrier(unsigned long long* barrier, unsigned arrivals) {
  state_of(barrier) = {0, arrivals, arrivals, 0};
}

inline void arrive_expecting(unsigned long long* barrier, unsigned bytes) {
  state_of(barrier).bytes += bytes, --state_of(barrier).pending;
  Settle(state_of(barrier));
}

inline void arrive(unsigned long long* barrier) { arrive_expecting(barrier, 0); }

// Every thread has come this far, so a phase that has not ended now never would.
inline void await_phase(unsigned long long* barrier, unsigned parity, bool concerned = true) {
  __syncthreads();
  auto& all = emulator::Pending();
  for (int i = all.copy_count; concerned && i--;) {
    if (all.copies[i].barrier != barrier) continue;
    Complete(all.copies[i]);
    state_of(barrier).bytes -= BytesOf(all.copies[i].box);
    Settle(state_of(barrier));
    all.copies[i] = all.copies[--all.copy_count];
  }
  if (concerned && state_of(barrier).phase == parity) abort();
}

inline void copy_box(unsigned char* to, const TensorMap* map, int column, int inner, int row,
                     int outer, unsigned long long* barrier) {
  const auto& box = *reinterpret_cast<const emulator::Tensor*>(map);
  if (inner >= box.extents[1] || outer >= box.extents[3]) abort();
  emulator::Start({barrier, to, box, {column, inner, row, outer}});
}

inline void copy_bytes(unsigned char* to, const unsigned char* from, unsigned bytes,
                       unsigned long long* barrier) {
  if ((size_t(from) | bytes) % 16) abort();
  emulator::Start({barrier, to, {from, bytes}});
}

template <class T, int N>
struct Wgmma {
  static void multiply(float (&c)[N / 2], unsigned long long a, unsigned long long b, bool adds) {
    emulator::Start({Multiply, c, a, b, {}, adds});
  }

  static void accumulate(float (&c)[N / 2], const unsigned* a, unsigned long long b) {
    struct Words {
      unsigned at[4];
    };
    const auto lanes = emulator::Exchange(Words{a[0], a[1], a[2], a[3]});
    emulator::Product product = {Accumulate, c, 0, b};
    for (int t = 0; t < 4; ++t) memcpy(product.words[t], &lanes(threadIdx.x % 32 / 4 * 4 + t), 16);
    emulator::Start(product);
  }

 private:
  // A descriptor's matrix has rows of 128 bytes, in groups of eight.
  static const unsigned char* At(unsigned long long descriptor, int row, int byte) {
    if (descriptor >> 62 != 1) abort();
    const unsigned start = descriptor & 0x3fff, panel = descriptor >> 16 & 0x3fff,
                   group = descriptor >> 32 & 0x3fff;
    const unsigned corner = 16 * (start + byte / 128 * panel + row / 8 * group);
    return emulator::shared + emulator::Swizzled(corner + row % 8 * 128 + byte % 128);
  }

  static int Column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  static void Multiply(const emulator::Product& product) {
    for (int i = 0; i < N / 2; ++i) {
      const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
      if (!product.adds) product.c[i] = 0;
      for (int byte = 0; byte < 32; byte += 16) {
        const auto* a = reinterpret_cast<const unsigned*>(At(product.a, row, byte));
        const auto* b = reinterpret_cast<const unsigned*>(At(product.b, Column(i), byte));
        for (int k = 0; k < 4; ++k) product.c[i] += dot<T>(a[k], b[k]);
      }
    }
  }

  static void Accumulate(const emulator::Product& product) {
    for (int i = 0; i < N / 2; i += 4) {
      for (int k = 0; k < 16; ++k) {
        const unsigned b = *reinterpret_cast<const unsigned*>(At(product.b, k, 2 * Column(i)));
        for (int j = 0; j < 4; ++j) {
          const unsigned a = product.words[k % 8 / 2][k / 8 * 2 + j / 2];
          product.c[i + j] += factor<T>(a, k % 2) * factor<T>(b, j % 2);
        }
      }
    }
  }
};

inline void open_products() {}
inline void commit_products() { ++emulator::Pending().groups[threadIdx.x]; }

template <int Groups>
void await_products_but() {
  auto& all = emulator::Pending();
  int& count = all.product_counts[threadIdx.x];
  int left = 0;
  for (int i = 0; i < count; ++i) {
    const emulator::Product& product = all.products[threadIdx.x][i];
    if (product.group < all.groups[threadIdx.x] - Groups) {
      product.run(product);
    } else {
      all.products[threadIdx.x][left++] = product;
    }
  }
  count = left;
}

}  // namespace hardware
}  // namespace jaxops
