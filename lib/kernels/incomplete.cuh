// The regularised incomplete gamma and beta functions. Each element iterates until it has the
// accuracy of its own type F, in float64, since the logarithm of the factor in front cancels.
#pragma once

#include "kernels/special.cuh"

namespace jaxops::special {

constexpr int kMostTerms = 1 << 20;  // Near its mean a series takes some 8 * sqrt(a).
constexpr f64 kTiny = 0x1p-500;      // Stands for a denominator of 0.

template <class F>
constexpr f64 kEnough = sizeof(F) == 4 ? 0x1p-28 : 0x1p-53;

JAXOPS_FN f64 nonzero(f64 x) { return fabs(x) < kTiny ? kTiny : x; }

struct Gamma {
  f64 lower, upper, slope;  // P(a, x), Q(a, x), and P's derivative by a.
};

// The series 8.7.1 for P below the mean, and above it the even part of the continued fraction 8.9.2
// for Q, by Lentz's method. A name that starts with d is a derivative by a.
template <class F>
__device__ __attribute__((noinline)) Gamma inside_gamma(f64 a, f64 x) {
  const f64 front = exp(a * log(x) - x - lgamma(a)), d_log_front = log(x) - digamma(a);
  const bool is_below = x < a || x < 1;
  if (!(front > 0)) return {f64(!is_below), f64(is_below), 0};
  if (is_below) {
    f64 term = 1, sum = 1, d_log_term = 0, d_sum = 0;
    for (int n = 1; n < kMostTerms && term > sum * kEnough<F> / 16; ++n) {
      const f64 r = 1 / (a + n);
      term *= x * r, d_log_term -= r, sum += term, d_sum += term * d_log_term;
    }
    const f64 lower = front / a * sum;
    return {lower, fmax(1 - lower, 0.), lower * (log(x) - digamma(a + 1) + d_sum / sum)};
  }
  f64 b = x + 1 - a, c = 1 / kTiny, d = 1 / b, d_log_c = 0, d_log_d = d;
  f64 fraction = d, d_log_fraction = d;
  for (int n = 1; n < kMostTerms; ++n) {
    const f64 top = n * (a - n), d_before = d, c_before = c;
    b += 2;
    d = 1 / nonzero(b + top * d_before), c = nonzero(b + top / c_before);
    d_log_d = d * (1 - d_before * (n + top * d_log_d));
    d_log_c = ((n - top * d_log_c) / c_before - 1) / c;
    fraction *= c * d, d_log_fraction += d_log_c + d_log_d;
    if (fabs(c * d - 1) + fabs(d_log_c + d_log_d) < 4 * kEnough<F>) break;
  }
  const f64 upper = front * fraction;
  return {1 - upper, upper, -upper * (d_log_front + d_log_fraction)};
}

template <class F>
JAXOPS_FN Gamma incomplete_gamma(F a, F x) {
  const f64 nan = not_a_number<F>(), far = infinity<F>();
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || a == far))) return {nan, nan, nan};
  if (a == 0 || x == far) return {1, 0, nan};
  if (x == 0 || a == far) return {0, 1, x == 0 ? 0 : nan};
  return inside_gamma<F>(a, x);
}

// The continued fraction 8.17.22, by Lentz's method. It converges fast below the mean.
template <class F>
__device__ __attribute__((noinline)) f64 beta_below_mean(f64 a, f64 b, f64 x, f64 log_front) {
  f64 c = 1, d = 1 / nonzero(1 - (a + b) * x / (a + 1)), fraction = d;
  for (int n = 2; n < kMostTerms; ++n) {
    const int m = n / 2;
    const f64 top = (n % 2 ? -(a + m) * (a + b + m) : m * (b - m)) * x / ((a + n - 1) * (a + n));
    d = 1 / nonzero(1 + top * d), c = nonzero(1 + top / c), fraction *= c * d;
    if (n % 2 && !(fabs(c * d - 1) > 4 * kEnough<F>)) break;
  }
  return exp(log_front + lgamma(a + b) - lgamma(a + 1) - lgamma(b)) * fraction;
}

template <class F>
JAXOPS_FN F incomplete_beta(F a, F b, F x) {
  const bool is_at_zero = a == 0 || b == infinity<F>(), is_at_one = b == 0 || a == infinity<F>();
  if (!(a >= 0 && b >= 0 && x >= 0 && x <= 1) || (is_at_zero && is_at_one)) {
    return not_a_number<F>();
  }
  if (is_at_zero || is_at_one || x == 0 || x == 1) return is_at_zero ? x != 0 : x == 1;
  const f64 log_front = a * log(f64(x)) + b * log1p(-f64(x));
  if (x < (a + 1.) / (f64(a) + b + 2)) return beta_below_mean<F>(a, b, x, log_front);
  return 1 - beta_below_mean<F>(b, a, 1. - x, log_front);
}

}  // namespace jaxops::special
