// The kernel for loops. A thread takes a vector of scalar states, or one state of small arrays,
// through every step, and keeps its carries in registers. It goes a batch of steps at a time, and
// loads a batch ahead.
//
// Besides the members in operand.cuh, the Spec has:
//   kTime            the dimension that counts the steps. A loop that stops by itself has one
//   kSteps, kBatch   how many there are, in all and in a batch. Batches start at multiples of it
//   kChunk           how many lie between two saved carries. If that is more than a batch, the
//                    carries that are resumed wait in shared memory, and a batch is one step
//   kReverse         whether the loop starts at the last
//   kResumedReverse  the same for its resumed carries, which may go the other way
//   kAhead           how many steps early it has L2 fetch what it scans, or 0
//   kSharingDims     the innermost, along which kLanes threads add up their terms at each step
//   Yields           what body() gives. GoesOn is the one that is false when to stop, or else void
#pragma once

#include "kernels/loop_operand.cuh"

namespace jaxops {

template <class Spec, class = typename Spec::Inputs, class = typename Spec::Yields,
          class = typename Spec::Outputs>
struct Loop;

template <class Spec, class... Inputs, class... Yields, class... Outputs>
struct Loop<Spec, List<Inputs...>, List<Yields...>, List<Outputs...>> {
  using Index = typename Spec::Index;
  static constexpr int kWidth = Spec::kWidth, kBatch = Spec::kBatch, kChunk = Spec::kChunk;
  static constexpr int kLanes = Spec::kLanes;
  static constexpr Index kSteps = Spec::kSteps, kChunks = (kSteps - 1) / kChunk + 1;
  static constexpr Dims kTime = 1ull << Spec::kTime, kAll = Box<Spec>::kAll;
  static constexpr Dims kOuter = kTime - 1, kInner = kAll & ~kTime & ~kOuter;
  static constexpr bool kResumes = ((Inputs::kRole == Role::kResumed) || ...);

  struct Geometry {
    Box<Spec> space;
  };

  template <class In>
  using Elements = Array<typename In::Value, kWidth * In::kSize>;
  template <int Steps>
  using Values = Registers<Held<Inputs, Elements<Inputs>, Steps>...>;
  using Batch = Registers<Held<Inputs, Fetched<Spec, Inputs>, kBatch>...>;
  using Yielded = Registers<Held<Yields, Elements<Yields>, 1>...>;

  void* const* buffers;
  const Geometry& geometry;
  typename Box<Spec>::Point point;
  bool is_real = true;  // Or else it only fills up its block or its group of lanes.
  Values<1> now;

  JAXOPS_FN Loop(void* const* buffers, const Geometry& geometry)
      : buffers(buffers), geometry(geometry) {}

  template <Dims Along>
  JAXOPS_FN Index stride() const {
    return Along & kTime ? geometry.space.template size<Along & kInner>() : 0;
  }

  // In an array that has `length` elements along time, between its margins.
  template <class Of, Dims Along = Of::kAlong>
  JAXOPS_FN Index offset(Index time, Index length) const {
    const auto& space = geometry.space;
    time += Index(Of::kBefore), length += Index(Of::kMargins);
    const Index outer = space.template offset<Along & kOuter>(point);
    return (Along & kTime ? outer * length + time : outer) * space.template size<Along & kInner>() +
           space.template offset<Along & kInner>(point);
  }

  template <class In>
  JAXOPS_FN auto load(Index time, Index length, int later = 0) const {
    const Index at = offset<In>(time, length);
    return fetched<Spec, In>(buffers, at, later * stride<In::kAlong>());
  }

  template <class In, Role Only, class From>
  JAXOPS_FN void set(const From& from) {
    if constexpr (In::kRole == Only) {
#pragma unroll
      for (int i = 0; i < kWidth * In::kSize; ++i) now.template of<In>()[0][i] = from[i];
    }
  }

  template <class In, Role Only>
  JAXOPS_FN void start(Index time = 0, Index length = 1) {
    if constexpr (In::kRole == Only) set<In, Only>(load<In>(time, length));
  }

  template <class In, int Steps>
  JAXOPS_FN void fetch(Batch& batch, Index number) const {
    if constexpr (In::kRole == Role::kResumed && kChunk == kBatch) {
      batch.template of<In>()[0] = load<In>(number, kChunks);
    } else if constexpr (In::kRole == Role::kScanned) {
#pragma unroll
      for (int t = 0; t < Steps; ++t) {
        batch.template of<In>()[t] = load<In>(number * kBatch, kSteps, t);
      }
    }
  }

  // A short batch is over before the next has come from memory, unless other threads hide that.
  template <class In>
  JAXOPS_FN void prefetch(Index time) const {
    if constexpr (In::kRole == Role::kScanned && Spec::kAhead > 0) {
      const Index then = Spec::kReverse ? time - Spec::kAhead : time + Spec::kAhead;
      In::prefetch(buffers, offset<In>(then < kSteps ? then : time, kSteps));
    }
  }

  // The compiler drops the work for whatever the caller leaves unread.
  JAXOPS_FN Yielded step(bool starts_batch = false) {
    FastPath unused;
    Yielded yielded = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Spec::template body<false>(unused, starts_batch, &now.template of<Inputs>()[0][i]...,
                                 &yielded.template of<Yields>()[0][i]...);
    }
    return yielded;
  }

  template <class In, Role Only>
  JAXOPS_FN void advance(Yielded& yielded) {
    if constexpr (In::kRole == Only) {
#pragma unroll
      for (int i = 0; i < kWidth * In::kSize; ++i) {
        const auto next = yielded.template of<typename In::Next>()[0][i];
        now.template of<In>()[0][i] = convert<typename In::Element>(next);
      }
    }
  }

  // With those that are not real.
  JAXOPS_FN Index sharers() const {
    return (geometry.space.template size<Spec::kSharingDims>() + kLanes - 1) / kLanes * kLanes;
  }

  JAXOPS_FN Index threads() const {
    return geometry.space.template size<kAll & ~kTime & ~Spec::kSharingDims>() * sharers();
  }

  static JAXOPS_FN Index thread() { return Index(blockIdx.x) * Spec::kThreads + threadIdx.x; }

  // Whole blocks need no test, which would cost instructions at every step.
  JAXOPS_FN bool is_needed() const {
    return threads() % (Spec::kThreads * kWidth) == 0 || thread() * kWidth < threads();
  }

  template <class Out, Kind Only, class From>
  JAXOPS_FN void store(From& from, Index time, Index length, int later = 0) const {
    if constexpr (Out::kKind == Only) {
      const auto& elements = from.template of<typename Out::Source>()[0];
      constexpr Dims kAlong = Only == Kind::kLast ? kAll & ~kTime : kAll;
      if constexpr (Out::kGathered > 0) {
        constexpr Index kRun = Out::kGathered;
        const Index own = time + later, first = own / kRun * kRun;
        const Index end = first + kRun < length ? first + kRun : length;
        Out::template keep<Spec::kThreads>(own - first, elements);
        if (Spec::kReverse ? own == first : own + 1 == end) {
          const Index at = offset<Out, kAlong>(first, length);
          Out::template store_kept<Spec::kThreads>(buffers, at, end - first, is_real);
        }
      } else if constexpr (Out::kShared) {
        const Index group =
            (time + later + Index(Out::kBefore)) * (threads() / kLanes) + thread() / kLanes;
        Out::template store_totals<kLanes>(buffers, group, elements, is_real, is_needed());
      } else if (is_real) {
        Out::store_own(buffers, offset<Out, kAlong>(time, length), elements,
                       later * stride<kAlong>());
      }
    }
  }

  JAXOPS_FN void replay_step(Batch& batch, int t) {
    (set<Inputs, Role::kScanned>(batch.template of<Inputs>()[t]), ...);
    Yielded yielded = step();
    (advance<Inputs, Role::kResumed>(yielded), ...);
  }

  // What the resumed carries are at each step of a chunk that is one batch.
  template <int Steps>
  JAXOPS_FN Values<kBatch> replayed(Batch& batch) {
    Values<kBatch> past;
    (set<Inputs, Role::kResumed>(batch.template of<Inputs>()[0]), ...);
#pragma unroll
    for (int k = 0; k < Steps; ++k) {
      const int t = Spec::kResumedReverse ? Steps - 1 - k : k;
      ((past.template of<Inputs>()[t] = now.template of<Inputs>()[0]), ...);
      replay_step(batch, t);
    }
    return past;
  }

  // Moves a resumed carry to or from its place for one step of a longer chunk.
  template <class In, bool Keeps>
  JAXOPS_FN void exchange(Index time) {
    if constexpr (In::kRole == Role::kResumed) {
#pragma unroll
      for (int i = 0; i < In::kSize; ++i) {
        auto &kept = past<In>(time % kChunk, i), &own = now.template of<In>()[0][i];
        Keeps ? kept = own : own = kept;
      }
    }
  }

  template <class In>
  static JAXOPS_FN auto& past(int t, int i) {
    __shared__ typename In::Value all[kChunk][In::kSize][Spec::kThreads];
    return all[t][i][threadIdx.x];
  }

  JAXOPS_FN void replay(Index chunk) {
    const Index first = chunk * kChunk, count = first + kChunk < kSteps ? kChunk : kSteps - first;
    (start<Inputs, Role::kResumed>(chunk, kChunks), ...);
    walk<1, Spec::kResumedReverse>(first, count, [&](Batch batch, Index time) {
      (exchange<Inputs, true>(time), ...);
      replay_step(batch, 0);
    });
  }

  template <int Steps>
  JAXOPS_FN void run_batch(Batch batch, Index number) {
    const Index time = number * kBatch, end = time + Steps;
    if (kChunk == kBatch ||
        (Spec::kReverse ? end % kChunk == 0 || end == kSteps : time % kChunk == 0)) {
      (store<Outputs, Kind::kSaved>(now, time / kChunk, kChunks), ...);
      if constexpr (kResumes && kChunk > kBatch) replay(time / kChunk);
    }
    Values<kBatch> past;
    if constexpr (kResumes && kChunk == kBatch) past = replayed<Steps>(batch);
#pragma unroll
    for (int k = 0; k < Steps; ++k) {
      const int t = Spec::kReverse ? Steps - 1 - k : k;
      (prefetch<Inputs>(time + t), ...);
      (set<Inputs, Role::kScanned>(batch.template of<Inputs>()[t]), ...);
      if constexpr (kChunk == kBatch) {
        (set<Inputs, Role::kResumed>(past.template of<Inputs>()[t]), ...);
      } else {
        (exchange<Inputs, false>(time), ...);
      }
      Yielded yielded = step(k == 0);
      (store<Outputs, Kind::kStacked>(yielded, time, kSteps, t), ...);
      (advance<Inputs, Role::kCarried>(yielded), ...);
    }
  }

  // Visits `count` batches of so many steps each, from the `first`-th on.
  template <int Steps, bool Reverse, class Visit>
  JAXOPS_FN void walk(Index first, Index count, Visit visit) {
    const auto nth = [=](Index n) { return first + (Reverse ? count - 1 - n : n); };
    Batch ahead = {};
    (fetch<Inputs, Steps>(ahead, nth(0)), ...);
#pragma unroll 1
    for (Index n = 0; n < count; ++n) {
      const Batch batch = ahead;
      (fetch<Inputs, Steps>(ahead, nth(n + 1 < count ? n + 1 : n)), ...);
      // Registers keep such a batch short, so the compiler would put its loads off to save some.
      if (1 < Steps && Steps <= 4) hardware::issue_loads();
      visit(batch, nth(n));
    }
  }

  template <int Steps>
  JAXOPS_FN void run_batches(Index first, Index count) {
    walk<Steps, Spec::kReverse>(first, count,
                                [&](Batch batch, Index n) { run_batch<Steps>(batch, n); });
  }

  JAXOPS_FN void run() {
    Index first = thread() * kWidth;
    if constexpr (kLanes > 1 || ((Outputs::kGathered > 0) || ...)) {
      const Index real = geometry.space.template size<Spec::kSharingDims>();
      is_real = is_needed() && first % sharers() < real;
      first = is_real ? first / sharers() * real + first % sharers() : 0;
    } else if (!is_needed()) {
      return;
    }
    point = geometry.space.template point<kAll & ~kTime>(first);
    now = {};
    (start<Inputs, Role::kFixed>(), ...);
    (start<Inputs, Role::kCarried>(), ...);

    if constexpr (kSame<typename Spec::GoesOn, void>) {
      constexpr Index kWhole = kSteps / kBatch, kRest = kSteps % kBatch;
      if constexpr (kRest && Spec::kReverse) run_batches<kRest>(kWhole, 1);
      if constexpr (kWhole) run_batches<kBatch>(0, kWhole);
      if constexpr (kRest && !Spec::kReverse) run_batches<kRest>(kWhole, 1);
    } else {
      static_assert(kWidth == 1);
      using Test = typename Spec::GoesOn;
      for (Yielded yielded = step(true); yielded.template of<Test>()[0][0]; yielded = step(true)) {
        (advance<Inputs, Role::kCarried>(yielded), ...);
      }
    }
    (store<Outputs, Kind::kLast>(now, 0, 1), ...);
  }
};

}  // namespace jaxops
