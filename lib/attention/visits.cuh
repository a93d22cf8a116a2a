// Which tiles a block visits, by the table that mask.cuh has made.
#pragma once

#include "attention/fragment.cuh"

namespace jaxops::attention {

// The table has a code for each cell of so many queries by so many keys.
constexpr int kCell = 64;
constexpr u32 kLive = 1;   // Some of its scores may count.
constexpr u32 kMixed = 2;  // Some are masked, so the mask must be evaluated.

// That of a tile of these sizes, which starts at this query and this key.
template <class Spec, int Queries, int Keys>
JAXOPS_FN u32 code_of(void* const* buffers, int batch, int query, int key) {
  u32 code = 0;
#pragma unroll
  for (int i = 0; i < Queries; i += kCell) {
#pragma unroll
    for (int j = 0; j < Keys; j += kCell) {
      if (query + i >= Spec::kQueries || key + j >= Spec::kKeys) continue;
      code |= *Spec::Table::address(buffers, batch, (query + i) / kCell, (key + j) / kCell);
    }
  }
  return code;
}

struct Visit {
  int step;  // Negative after the last.
  bool is_mixed;
};

// The live ones among the steps from `first` to `end`. Each lane asks `code` about one step, so a
// warp learns of 32 at once.
template <class Spec, class Code>
struct Visits {
  Code code;
  int first, end;
  u32 live = 0, mixed = 0;  // Of the 32 steps before `first`.

  JAXOPS_FN Visit next() {
    if constexpr (!kPresent<typename Spec::Table>) {
      return {first < end ? first++ : -1, false};
    } else {
      for (; !live; first += 32) {
        if (first >= end) return {-1, false};
        const u32 own = first + int(lane()) < end ? code(first + lane()) : 0;
        live = hardware::ballot(own & kLive), mixed = hardware::ballot(own & kMixed);
      }
      const int bit = __popc(~live & live - 1);
      live &= live - 1;
      return {first - 32 + bit, bool(mixed >> bit & 1)};
    }
  }
};

template <class Spec, class Code>
JAXOPS_FN Visits<Spec, Code> visits(int first, int end, Code code) {
  return {code, first, end};
}

}  // namespace jaxops::attention
