// A loop's arrays. Each has `Size` consecutive elements for a point, and offsets count the points.
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

// jaxops/ir/loop.py describes these.
enum class Role { kFixed, kScanned, kCarried, kResumed };
enum class Kind { kLast, kStacked, kSaved };

constexpr int kSectorBytes = 32;

template <u64 Before, u64 After>
struct Margins {
  static constexpr u64 kBefore = Before, kMargins = Before + After;
};

template <int Number, class V, int Size>
struct Yield {
  using Value = V;
  static constexpr int kSize = Size;
};

// The elements of one point, in the widest vectors that divide them.
template <class T, int Size>
struct Vectors {
  static constexpr int kEach = (Size & -Size) * kBits<T> < 128 ? Size & -Size : 128 / kBits<T>;
  Vector<T, kEach> vector[Size / kEach];

  JAXOPS_FN Register<T> operator[](int i) const { return vector[i / kEach][i % kEach]; }
};

template <class In, Role R, int Size, class Yielded, class Around>
struct InRole : In, Around {
  static constexpr Role kRole = R;
  static constexpr int kSize = Size;
  using Next = Yielded;

  template <class Index>
  static JAXOPS_FN void prefetch(void* const* buffers, Index offset) {
    using One = Vector<typename In::Element, 1>;
#pragma unroll
    for (int i = 0; i < Size; i += kSectorBytes / One::kBytes) {
      hardware::prefetch(One::address(buffers[In::kBuffer], offset * Size + i));
    }
  }
};

template <class Spec, class In>
using Fetched = If<In::kSize == 1, Loaded<Spec, In>, Vectors<typename In::Element, In::kSize>>;

template <class Spec, class In, class Index>
JAXOPS_FN Fetched<Spec, In> fetched(void* const* buffers, Index offset, Index rise) {
  if constexpr (In::kSize > 1) {
    Fetched<Spec, In> all;
    constexpr int kEach = Fetched<Spec, In>::kEach;
#pragma unroll
    for (int i = 0; i < In::kSize; i += kEach) {
      all.vector[i / kEach] =
          In::template load<kEach>(buffers, offset * In::kSize, rise * In::kSize + i);
    }
    return all;
  } else if constexpr (Access<Spec, In::kAlong>::kContiguous) {
    return In::template load<Spec::kWidth>(buffers, offset, rise);
  } else {
    return Loaded<Spec, In>::filled(In::template load<1>(buffers, offset, rise)[0]);
  }
}

// If it is `Shared`, a point is a group of lanes at one step, and has the sums of their terms.
// With `Gathered` steps, those wait in shared memory, and a warp stores them in long runs.
template <class Out, Kind K, class YieldOrCarry, bool Shared, int Gathered, class Around>
struct OfKind : Out, Around {
  static constexpr Kind kKind = K;
  static constexpr bool kShared = Shared;
  static constexpr int kGathered = Gathered;
  using Source = YieldOrCarry;
  using V = typename Out::Value;
  static constexpr int kSize = Source::kSize;

  template <int N, class Index>
  static JAXOPS_FN void store_own(void* const* buffers, Index offset, const Array<V, N>& elements,
                                  Index rise) {
    constexpr int kEach = kSize > 1 ? Vectors<typename Out::Element, kSize>::kEach : N;
#pragma unroll
    for (int i = 0; i < N; i += kEach) {
      Array<V, kEach> vector;
#pragma unroll
      for (int k = 0; k < kEach; ++k) vector[k] = elements[i + k];
      Out::store(buffers, offset * kSize, vector, rise * kSize + i);
    }
  }

  // An odd length keeps the threads' rows in different banks.
  template <int Threads>
  static JAXOPS_FN auto& waiting() {
    __shared__ V all[Threads][Gathered * kSize | 1];
    return all;
  }

  template <int Threads>
  static JAXOPS_FN void keep(int step, const Array<V, kSize>& elements) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) waiting<Threads>()[threadIdx.x][step * kSize + i] = elements[i];
  }

  // Each thread has kept so many steps, for the points from its `offset` on.
  template <int Threads, class Index>
  static JAXOPS_FN void store_kept(void* const* buffers, Index offset, int steps, bool is_real) {
    constexpr u32 kRun = Gathered * kSize;
    constexpr Index kNowhere = ~Index(0);
    __syncthreads();
#pragma unroll 4
    for (u32 n = threadIdx.x % 32; n < 32 * kRun; n += 32) {
      const u32 apart = (threadIdx.x ^ n / kRun) % 32, i = n % kRun;
      const Index at = __shfl_xor_sync(~0u, is_real ? offset : kNowhere, apart);
      const Array<V, 1> element = {waiting<Threads>()[threadIdx.x ^ apart][i]};
      if (at != kNowhere && i < steps * kSize) Out::store(buffers, at * kSize + i, element);
    }
    __syncthreads();
  }

  template <int Lanes, class Index>
  static JAXOPS_FN void store_totals(void* const* buffers, Index group,
                                     const Array<V, kSize>& terms, bool is_real, bool has_group) {
    Array<V, kSize> own;
#pragma unroll
    for (int i = 0; i < kSize; ++i) own[i] = is_real ? terms[i] : V(0);
    halve<Lanes / 2>(buffers, group * kSize, own, has_group ? kSize : 0);
  }

  // Two lanes swap halves, and each adds up one. So N sums take about N shuffles, and not 5 N.
  // The first `count` of these elements lie at the offset.
  template <int Apart, int N, class Index>
  static JAXOPS_FN void halve(void* const* buffers, Index offset, const Array<V, N>& terms,
                              int count) {
    if constexpr (Apart == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) Out::store(buffers, offset, Array<V, 1>{terms[i]}, Index(i));
      }
    } else {
      constexpr int kHalf = (N + 1) / 2;
      const bool is_upper = threadIdx.x & Apart;
      Array<V, kHalf> sums;
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        const V low = terms[i], high = i + kHalf < N ? terms[(i + kHalf) % N] : low;
        sums[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, Apart);
      }
      count = is_upper ? count - kHalf : count < kHalf ? count : kHalf;
      halve<Apart / 2>(buffers, offset + is_upper * kHalf, sums, count);
    }
  }
};

}  // namespace jaxops
