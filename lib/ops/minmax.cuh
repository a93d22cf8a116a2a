// maximum and minimum. Bit i of their mask says that input i gets the cotangent, or a share of it.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::minmax {

template <bool Largest, class T, class... Rest>
JAXOPS_FN T value(T best, Rest... rest) {
  ((best = Largest ? maximum(best, rest) : minimum(best, rest)), ...);
  return best;
}

// Every comparison with a NaN fails, which leaves every bit clear.
template <bool Largest, bool FirstOnly, class T, class... Rest>
JAXOPS_FN u32 mask(T first, Rest... rest) {
  if constexpr (sizeof...(Rest) == 1) {
    const T second{rest...};
    const bool wins = Largest ? first >= second : first <= second;
    const bool loses = Largest ? first < second : first > second;
    return u32(wins) | u32(FirstOnly ? loses : Largest ? first <= second : first >= second) << 1;
  } else {
    const T result = value<Largest>(first, rest...);
    u32 bits = first == result, i = 0;
    ((bits |= u32(rest == result) << ++i), ...);
    return FirstOnly ? bits & -bits : bits;
  }
}

// `Sharers` is the most inputs that the cotangent can be split among: 1 if it is not split.
template <int Input, int Sharers, class F>
JAXOPS_FN F gradient(F g, u32 mask) {
  if constexpr (Sharers == 2) {
    g *= mask == 3 ? F(0.5) : F(1);
  } else if constexpr (Sharers > 2) {
    // Ties are common in 16 bits, so the share is chosen among constants: a division would branch.
    const int count = __popc(mask);
    F share = 1;
#pragma unroll
    for (int n = 2; n <= Sharers; ++n) share = select(count == n, F(1) / n, share);
    g *= share;
  }
  return mask >> Input & 1 ? g : F(0);
}

}  // namespace jaxops::minmax
