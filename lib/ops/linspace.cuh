// linspace: point i of those that cut [start, stop] into n intervals. Work that does not depend on
// i is written here all the same: where the ends are uniform, the compiler does it once a thread.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::linspace {

// Counting from the nearer end makes both ends exact and a symmetric range antisymmetric. Neither
// half reaches the true midpoint and rounding is monotone, so no point steps backwards.
template <class T, class Count>
JAXOPS_FN T float_point(T start, T stop, Count i, Count n) {
  f64 a = start, b = stop, unit = 1;
  if constexpr (kSame<T, f64>) {
    // Keeps b - a from overflow, and the step from losing bits as a subnormal.
    const f64 size = fmax(fabs(a), fabs(b));
    unit = size > 0x1p1000 ? 4 : size < 0x1p-900 ? 0x1p-200 : 1;
    a /= unit;
    b /= unit;
  }
  const bool finite = is_finite(start) & is_finite(stop);
  const T middle = hardware::once(T((a + b) / 2 * unit));
  const f64 span = finite ? b - a : 0, sum = a + b;
  const f64 step = hardware::once(span / f64(n));
  a = hardware::once(finite ? a : sum);
  b = hardware::once(finite ? b : sum);

  using Steps = If<sizeof(Count) == 4, i32, i64>;
  const bool early = 2 * i < n;
  const Steps steps = early ? i : i - n;  // From the nearer end.
  const T end = early ? start : stop;
  const T point = T(fma(f64(steps), step, early ? a : b) * unit);
  const T inner = 2 * i == n ? middle : point;
  return steps == 0 ? end : inner;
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

template <class T, class Count>
JAXOPS_FN T value(T start, T stop, Count i, Count n) {
  if constexpr (kFloat<T>) {
    return float_point(start, stop, i, n);
  } else {
    return integer_point(start, stop, i, n);
  }
}

template <bool OfStop, class F, class Count>
JAXOPS_FN F gradient(F g, Count i, Count n) {
  return g * F(f64(OfStop ? i : n - i) * (1 / f64(n)));
}

}  // namespace jaxops::linspace
