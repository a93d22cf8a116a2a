// The kernel for loops whose step is elementwise. A thread takes one vector through every step, and
// keeps its carries in registers. It goes a chunk of steps at a time, and loads a chunk ahead.
//
// Besides the members in operand.cuh, the Spec has:
//   kTime            the dimension that counts the steps. A loop that stops by itself has one
//   kSteps, kChunk   how many there are, in all and in a chunk. Chunks start at multiples of it
//   kReverse         whether the loop starts at the last
//   kResumedReverse  the same for its resumed carries, which may go the other way
//   Yields           what body() gives. GoesOn is the one that is false when to stop, or else void
#pragma once

#include "kernels/operand.cuh"

namespace jaxops {

// jaxops/ir/loop.py describes these.
enum class Role { kFixed, kScanned, kCarried, kResumed };
enum class Kind { kLast, kStacked, kSaved };

template <int Number, class V>
struct Yield {
  using Value = V;
};

template <class In, Role R, class Yielded = void>
struct InRole : In {
  static constexpr Role kRole = R;
  using Next = Yielded;
};

template <class Out, Kind K, class YieldOrCarry>
struct OfKind : Out {
  static constexpr Kind kKind = K;
  using Source = YieldOrCarry;
};

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Yields,
          class = typename Spec::Outputs>
struct Loop;

template <class Spec, class... Inputs, class... Yields, class... Outputs>
struct Loop<Spec, List<Inputs...>, List<Yields...>, List<Outputs...>> {
  using Index = typename Spec::Index;
  static constexpr int kWidth = Spec::kWidth, kChunk = Spec::kChunk;
  static constexpr Index kSteps = Spec::kSteps, kChunks = (kSteps - 1) / kChunk + 1;
  static constexpr Dims kTime = 1ull << Spec::kTime, kAll = Box<Spec>::kAll;
  static constexpr Dims kOuter = kTime - 1, kInner = kAll & ~kTime & ~kOuter;

  struct Geometry {
    Box<Spec> space;
  };

  template <int Steps>
  using Values = Registers<Held<Inputs, Array<typename Inputs::Value, kWidth>, Steps>...>;
  using Chunk = Registers<Held<Inputs, Loaded<Spec, Inputs>, kChunk>...>;
  using Yielded = Results<1, kWidth, Yields...>;

  void* const* buffers;
  const Geometry& geometry;
  typename Box<Spec>::Point point;
  Values<1> now;

  JAXOPS_FN Loop(void* const* buffers, const Geometry& geometry)
      : buffers(buffers), geometry(geometry) {}

  template <Dims Along>
  JAXOPS_FN Index stride() const {
    return Along & kTime ? geometry.space.template size<Along & kInner>() : 0;
  }

  // In an array that has `length` elements along time.
  template <Dims Along>
  JAXOPS_FN Index offset(Index time, Index length) const {
    const auto& space = geometry.space;
    const Index outer = space.template offset<Along & kOuter>(point);
    return (Along & kTime ? outer * length + time : outer) * space.template size<Along & kInner>() +
           space.template offset<Along & kInner>(point);
  }

  template <class In>
  JAXOPS_FN Loaded<Spec, In> load(Index at, Index rise = 0) const {
    if constexpr (Access<Spec, In::kAlong>::kContiguous) {
      return In::template load<kWidth>(buffers, at, rise);
    } else {
      return Loaded<Spec, In>::filled(In::template load<1>(buffers, at, rise)[0]);
    }
  }

  template <class In, Role Only, class Fetched>
  JAXOPS_FN void set(const Fetched& fetched) {
    if constexpr (In::kRole == Only) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) now.template of<In>()[0][i] = fetched[i];
    }
  }

  template <class In>
  JAXOPS_FN void start() {
    if constexpr (In::kRole == Role::kFixed || In::kRole == Role::kCarried) {
      set<In, In::kRole>(load<In>(offset<In::kAlong>(0, 1)));
    }
  }

  template <class In, int Steps>
  JAXOPS_FN void fetch(Chunk& chunk, Index number) const {
    if constexpr (In::kRole == Role::kResumed) {
      chunk.template of<In>()[0] = load<In>(offset<In::kAlong>(number, kChunks));
    } else if constexpr (In::kRole == Role::kScanned) {
      const Index first = offset<In::kAlong>(number * kChunk, kSteps);
#pragma unroll
      for (int t = 0; t < Steps; ++t) {
        chunk.template of<In>()[t] = load<In>(first, t * stride<In::kAlong>());
      }
    }
  }

  // The compiler drops the work for whatever the caller leaves unread.
  JAXOPS_FN Yielded step(bool starts_chunk = false) {
    FastPath unused;
    Yielded yielded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Spec::template body<false>(unused, starts_chunk, now.template of<Inputs>()[0][i]...,
                                 yielded.template of<Yields>()[0][i]...);
    }
    return yielded;
  }

  template <class In, Role Only>
  JAXOPS_FN void advance(Yielded& yielded) {
    if constexpr (In::kRole == Only) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const auto next = yielded.template of<typename In::Next>()[0][i];
        now.template of<In>()[0][i] = convert<typename In::Element>(next);
      }
    }
  }

  template <class Out, Kind Only, class From>
  JAXOPS_FN void store(From& from, Index time, Index length, int later = 0) const {
    if constexpr (Out::kKind == Only) {
      constexpr Dims kAlong = Only == Kind::kLast ? kAll & ~kTime : kAll;
      Out::store(buffers, offset<kAlong>(time, length), from.template of<typename Out::Source>()[0],
                 later * stride<kAlong>());
    }
  }

  // What the resumed carries are at each of the chunk's steps.
  template <int Steps>
  JAXOPS_FN Values<kChunk> replayed(Chunk& chunk) {
    Values<kChunk> past;
    (set<Inputs, Role::kResumed>(chunk.template of<Inputs>()[0]), ...);
#pragma unroll
    for (int k = 0; k < Steps; ++k) {
      const int t = Spec::kResumedReverse ? Steps - 1 - k : k;
      (set<Inputs, Role::kScanned>(chunk.template of<Inputs>()[t]), ...);
      ((past.template of<Inputs>()[t] = now.template of<Inputs>()[0]), ...);
      Yielded yielded = step();
      (advance<Inputs, Role::kResumed>(yielded), ...);
    }
    return past;
  }

  template <int Steps>
  JAXOPS_FN void run_chunk(Chunk chunk, Index number) {
    (store<Outputs, Kind::kSaved>(now, number, kChunks), ...);
    Values<kChunk> past;
    if constexpr (((Inputs::kRole == Role::kResumed) || ...)) past = replayed<Steps>(chunk);
#pragma unroll
    for (int k = 0; k < Steps; ++k) {
      const int t = Spec::kReverse ? Steps - 1 - k : k;
      (set<Inputs, Role::kScanned>(chunk.template of<Inputs>()[t]), ...);
      (set<Inputs, Role::kResumed>(past.template of<Inputs>()[t]), ...);
      Yielded yielded = step(k == 0);
      (store<Outputs, Kind::kStacked>(yielded, number * kChunk, kSteps, t), ...);
      (advance<Inputs, Role::kCarried>(yielded), ...);
    }
  }

  // `count` chunks of so many steps each, from the `first`-th on.
  template <int Steps>
  JAXOPS_FN void run_chunks(Index first, Index count) {
    const auto nth = [=](Index n) { return first + (Spec::kReverse ? count - 1 - n : n); };
    Chunk ahead = {};
    if (count) (fetch<Inputs, Steps>(ahead, nth(0)), ...);
#pragma unroll 1
    for (Index n = 0; n < count; ++n) {
      const Chunk chunk = ahead;
      if (n + 1 < count) (fetch<Inputs, Steps>(ahead, nth(n + 1)), ...);
      run_chunk<Steps>(chunk, nth(n));
    }
  }

  JAXOPS_FN void run() {
    const Index first = (Index(blockIdx.x) * Spec::kThreads + threadIdx.x) * kWidth;
    if (first >= geometry.space.template size<kAll & ~kTime>()) return;
    point = geometry.space.template point<kAll & ~kTime>(first);
    now = {};
    (start<Inputs>(), ...);

    if constexpr (kSame<typename Spec::GoesOn, void>) {
      constexpr Index kWhole = kSteps / kChunk, kRest = kSteps % kChunk;
      if constexpr (kRest && Spec::kReverse) run_chunks<kRest>(kWhole, 1);
      if constexpr (kWhole) run_chunks<kChunk>(0, kWhole);
      if constexpr (kRest && !Spec::kReverse) run_chunks<kRest>(kWhole, 1);
    } else {
      static_assert(kWidth == 1);
      while (step().template of<typename Spec::GoesOn>()[0][0]) run_chunk<1>({}, 0);
    }
    (store<Outputs, Kind::kLast>(now, 0, 1), ...);
  }
};

}  // namespace jaxops
