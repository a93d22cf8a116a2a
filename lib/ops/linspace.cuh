// linspace: point i of those that cut [start, stop] into n intervals. Work that does not depend on
// i is written here all the same: where the ends are uniform, the compiler does it once a thread.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::linspace {

JAXOPS_FN bool is_negative_zero(f32 x) { return bit_cast<u32>(x) == 0x80000000u; }

// i - from. A conversion runs at an eighth of the usual rate, so small counts go without one.
template <class Count>
JAXOPS_FN f64 difference(Count i, Count from) {
  if constexpr (sizeof(Count) == 4) {
    const u64 whole = bit_cast<u64>(0x1p52);
    return bit_cast<f64>(whole | i) - bit_cast<f64>(whole | from);
  } else {
    return i64(i - from);
  }
}

// Counting from the nearer end makes both ends exact and a symmetric range antisymmetric. Neither
// half reaches the true midpoint and rounding is monotone, so no point steps backwards.
template <bool Fast, class T, class Count>
JAXOPS_FN T float_point(T start, T stop, Count i, Count n, FastPath& fast) {
  f64 a = start, b = stop, unit = 1;
  if constexpr (kSame<T, f64>) {
    // Keeps b - a from overflow, and the step from losing bits as a subnormal.
    const f64 size = fmax(fabs(a), fabs(b));
    unit = size > 0x1p1000 ? 4 : size < 0x1p-900 ? 0x1p-200 : 1;
    a /= unit;
    b /= unit;
  }
  // The correctly rounded (b - a) / n, by Markstein's method. The compiler would repeat a division
  // of converted ends for every point.
  const f64 reciprocal = 1 / f64(n), estimate = (b - a) * reciprocal;
  const f64 step = fma(fma(-estimate, f64(n), b - a), reciprocal, estimate);

  // The fast path leaves out the eight points around the middle. Which end is nearer is then the
  // same for a whole vector, and the compiler sees that.
  const bool early = Fast ? i / 8 < n / 16 : 2 * i < n;
  const Count nearer = select<Count>(early, 0, n);
  const T point = T(fma(difference(i, nearer), step, select(early, a, b)) * unit);
  const bool finite = is_finite(start) & is_finite(stop);
  if constexpr (Fast) {
    // The ends come out of the sum as they went in, unless they are -0.
    fast.require(finite & !is_negative_zero(start) & !is_negative_zero(stop));
    fast.require(i / 8 != n / 16);
    return point;
  }
  const T inner = select(finite, select(2 * i == n, T((a + b) / 2 * unit), point), start + stop);
  return select(i == nearer, select(early, start, stop), inner);
}

// The exact point is `whole + rest / n` from start. The quotient of (span % n) * i by n, whose
// dividend can pass 64 bits, is estimated in f64 and corrected by its wrapping remainder.
template <class T, class Count>
JAXOPS_FN T integer_point(T start, T stop, Count i, Count n) {
  using U = Wrapping<T>;
  const bool rising = start <= stop;
  const U span = rising ? U(stop) - U(start) : U(start) - U(stop);
  const U stride = span / n;
  const Count spare = span % n;

  Count carried = Count(fma(f64(i), f64(spare) / f64(n), 0.5));  // The quotient, or one more.
  const Count rest = spare * i - carried * n;
  carried -= rest >= n;

  const U whole = stride * U(i) + U(carried);
  const T point = T(rising ? U(start) + whole : U(start) - whole);
  if (rest == 0) return point;
  return rising ? T(point + (point < T(0))) : T(point - (point > T(0)));  // Toward zero.
}

template <bool Fast, class T, class Count>
JAXOPS_FN T value(T start, T stop, Count i, Count n, FastPath& fast) {
  if constexpr (kFloat<T>) {
    return float_point < Fast && kSame < T, f32 >> (start, stop, i, n, fast);
  } else {
    return integer_point(start, stop, i, n);
  }
}

template <bool OfStop, class F, class Count>
JAXOPS_FN F gradient(F g, Count i, Count n) {
  return g * F(f64(OfStop ? i : n - i) * (1 / f64(n)));
}

}  // namespace jaxops::linspace
