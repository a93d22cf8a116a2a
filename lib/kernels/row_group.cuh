// A row group: the threads that share a row, and how they combine what each has made of its part.
//
// The Spec has:
//   kGroupThreads  a group's threads in one block: a power of two up to a warp, or else whole warps
//   kBlocks        the blocks that a group spans, each of which then holds no other
//   kCluster       kBlocks if they are a cluster, as they must be to combine anything, or else 1
#pragma once

#include "kernels/reducer.cuh"

namespace jaxops {

template <class R, class V, int N>
JAXOPS_FN V reduced(Array<V, N> elements) {
#pragma unroll
  for (int half = N / 2; half; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) elements[i] = R::of(elements[i], elements[i + half]);
  }
  return elements[0];
}

template <class R, class F, int N>
JAXOPS_FN F reduced(Array<Product<F>, N> terms) {
  F total = R::template none<F>();
#pragma unroll
  for (int i = 0; i < N; ++i) total = R::of(total, terms[i]);
  return total;
}

// A reduction along a row, as far as one thread has come.
template <class R, class V, class Term = V>
struct Running {
  using Value = Term;
  V state = R::template none<V>();

  template <int N>
  JAXOPS_FN void take(int, u32, const Array<Term, N>& elements) {
    state = N == 1 ? R::of(state, elements[0]) : R::of(state, reduced<R>(elements));
  }

  JAXOPS_FN void flush() {}

  static JAXOPS_FN V of(V a, V b) { return R::of(a, b); }
  JAXOPS_FN V result() const { return R::of(R::template start<V>(), state); }
};

// The sum of exp(x - max(x)) * weight, in one pass: whenever the maximum so far rises, the sum so
// far is scaled down. The maximum is kept finite, so that an infinite x never meets itself.
struct SumOfExponentials;

template <>
struct Running<SumOfExponentials, f32> {
  static constexpr f32 kFinite = 0x1.fffffep127f;

  struct Value {
    f32 x, weight;
  };
  Value state = {-kFinite, 0};  // The one term that the terms so far amount to.

  static JAXOPS_FN f32 at(f32 largest, Value term) {
    return hardware::exp2_ftz((term.x - largest) * (1 / kLn2)) * term.weight;
  }

  template <int N>
  JAXOPS_FN void take(int, u32, const Array<Value, N>& terms) {
    Array<f32, N> elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = terms[i].x;
    const f32 largest = minimum(maximum(state.x, reduced<Extreme<true>>(elements)), kFinite);
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = at(largest, terms[i]);
    state = {largest, at(largest, state) + reduced<Plus>(elements)};
  }

  JAXOPS_FN void flush() {}

  static JAXOPS_FN Value of(Value a, Value b) {
    const f32 largest = maximum(a.x, b.x);
    return {largest, at(largest, a) + at(largest, b)};
  }

  JAXOPS_FN f32 result() const { return state.weight; }
};

template <class Spec>
struct RowGroup {
  static constexpr u32 kWarp = 32, kHere = Spec::kGroupThreads, kSize = kHere * Spec::kBlocks;
  static constexpr u32 kGroups = Spec::kThreads / kHere, kWarps = kSize / kWarp;

  u32 turn = 0;  // Stages alternate between two places in shared memory, so one barrier will do.

  static JAXOPS_FN u32 group() { return kGroups == 1 ? 0 : threadIdx.x / kHere; }
  static JAXOPS_FN u32 rank() { return blockIdx.x % Spec::kBlocks * kHere + threadIdx.x % kHere; }

  static JAXOPS_FN u64& mailbox(u32 side) {
    __shared__ u64 mailboxes[2];
    return mailboxes[side];
  }

  // Nothing may be sent to a block until it has started.
  static JAXOPS_FN void gather() {
    if constexpr (Spec::kCluster > 1) {
      if (threadIdx.x < 2) hardware::open_mailbox(mailbox(threadIdx.x));
      hardware::meet_cluster();
    }
  }

  template <u32 Threads, class Total>
  static JAXOPS_FN void combine_in_warp(Total& total) {
    using State = decltype(total.state);
#pragma unroll
    for (u32 apart = Threads / 2; apart; apart /= 2) {
      const auto bits = bit_cast<Unsigned<8 * sizeof(State)>>(total.state);
      total.state = Total::of(total.state, bit_cast<State>(__shfl_xor_sync(~0u, bits, apart)));
    }
  }

  template <class Total>
  JAXOPS_FN void publish(const Total& total, u64* slots) const {
    const u64 bits = bit_cast<Unsigned<8 * sizeof total.state>>(total.state);
    const u32 lane = threadIdx.x % kWarp;
    if constexpr (Spec::kCluster > 1) {
      if (lane < Spec::kCluster)
        hardware::send(lane, slots[rank() / kWarp], bits, mailbox(turn % 2));
    } else if (lane == 0) {
      slots[rank() / kWarp] = bits;
    }
  }

  template <class Total>
  static JAXOPS_FN void collect(Total& total, const u64* slots) {
    using State = decltype(total.state);
    constexpr u32 kReaders = kWarps > 16  ? 32
                             : kWarps > 8 ? 16
                             : kWarps > 4 ? 8
                             : kWarps > 2 ? 4
                                          : 2;
    total = {};
#pragma unroll
    for (u32 first = 0; first < kWarps; first += kReaders) {
      const u32 warp = first + threadIdx.x % kReaders;
      if (warp >= kWarps) break;
      const State state = bit_cast<State>(Unsigned<8 * sizeof(State)>(slots[warp]));
      total.state = first ? Total::of(total.state, state) : state;
    }
    combine_in_warp<kReaders>(total);
  }

  // Leaves every thread of the group with the same totals, to the bit.
  template <class... Totals>
  JAXOPS_FN void combine(Totals&... totals) {
    (combine_in_warp<(kHere < kWarp ? kHere : kWarp)>(totals), ...);
    if constexpr (kWarps > 1) {
      __shared__ u64 memory[2][kGroups][sizeof...(Totals)][kWarps];
      auto& slots = memory[turn % 2][group()];
      int written = 0, read = 0;
      (publish(totals, slots[written++]), ...);
      if constexpr (Spec::kCluster > 1) {
        hardware::receive(mailbox(turn % 2), sizeof slots, turn / 2 % 2);
      } else {
        __syncthreads();
      }
      (collect(totals, slots[read++]), ...);
      ++turn;
    }
  }
};

}  // namespace jaxops
