// Special functions that CUDA lacks. They are NaN outside their domains, as JAX's are.
// Formulas are numbered as in NIST's Digital Library of Mathematical Functions.
#pragma once

#include "kernels/math.cuh"

namespace jaxops::special {

constexpr f64 kPi = 3.141592653589793;

// The Bernoulli number B(2k).
JAXOPS_FN constexpr f64 bernoulli(int k) {
  constexpr f64 kNumbers[] = {1,
                              1. / 6,
                              -1. / 30,
                              1. / 42,
                              -1. / 30,
                              5. / 66,
                              -691. / 2730,
                              7. / 6,
                              -3617. / 510,
                              43867. / 798,
                              -174611. / 330,
                              854513. / 138,
                              -236364091. / 2730};
  return kNumbers[k];
}

// The asymptotic series 5.11.2. Below where that holds, the recurrence 5.5.2 takes a fixed number
// of steps, whose reciprocals are added as one fraction. Negative x is reflected, by 5.5.4.
template <class F>
JAXOPS_FN F digamma(F x) {
  constexpr int kSteps = sizeof(F) == 4 ? 4 : 10, kTerms = sizeof(F) == 4 ? 4 : 8;
  F z = x < 0 ? 1 - x : x, steps = 0;
  if (z < kSteps) {
    F top = 1, bottom = z;
#pragma unroll
    for (int k = 1; k < kSteps; ++k) top = fma(top, z + k, bottom), bottom *= z + k;
    steps = top / bottom, z += kSteps;
  }
  const F r = 1 / z;
  F series = 0;
#pragma unroll
  for (int k = kTerms; k; --k) series = fma(series, r * r, F(bernoulli(k) / (2 * k)));
  const F result = log(z) - fma(r, fma(series, r, F(0.5)), steps);
  if (x >= 0) return x == 0 ? -infinity<F>() : result;
  return x == rint(x) ? not_a_number<F>() : result - F(kPi) * cospi(x) / sinpi(x);
}

// Hurwitz's, from ten terms and the Euler-Maclaurin formula 25.11.43 for the rest. That is
// how JAX's is made too, so both fail where q is below about -5.
template <class F>
__device__ __attribute__((noinline)) F zeta(F s, F q) {
  const auto term = [s](F a) { return s == 2 ? 1 / (a * a) : pow(a, -s); };
  if (s == 1) return infinity<F>();
  if (q <= 0 && q == floor(q)) return s / 2 == floor(s / 2) ? infinity<F>() : not_a_number<F>();
  if (s < 1 || (q <= 0 && s != floor(s))) return not_a_number<F>();
  if (q == infinity<F>() && s == s) return 0;
  F sum = 0;
#pragma unroll 1
  for (int k = 0; k < 10; ++k) sum += term(q + k);
  const F a = q + 10, last = term(a), r = 1 / a;
  if (fabs(last) < fabs(sum) * F(sizeof(F) == 4 ? 0x1p-30 : 0x1p-60)) return sum;
  F series = 0;
#pragma unroll
  for (int k = sizeof(F) == 4 ? 6 : 12; k; --k) {
    const F ratio = (s + (2 * k - 1)) * r * ((s + 2 * k) * r) * F(1. / ((2 * k + 1) * (2 * k + 2)));
    series = fma(series, ratio, F(bernoulli(k)));
  }
  return sum + last * (a / (s - 1) + F(0.5) * fma(s * r, series, F(1)));
}

// By 5.15.2 and 25.11.12.
template <class F>
JAXOPS_FN F polygamma(F n, F x) {
  if (n == 0) return digamma(x);
  if (n < 0 || n != floor(n)) return not_a_number<F>();
  const F factorial = n == 1 ? 1 : tgamma(n + 1);
  return (n / 2 == floor(n / 2) ? -factorial : factorial) * zeta(n + 1, x);
}

// exp(-|x|) I(x), from the power series 10.25.2 or the asymptotic one, 10.40.1. Where they meet,
// the first term that each leaves out is below half an ulp.
template <int Order, class F>
JAXOPS_FN F scaled_bessel(F x) {
  constexpr bool kSingle = sizeof(F) == 4;
  const F z = fabs(x);
  F sum = 1;
  if (z < (kSingle ? 9 : 20)) {
    // Many terms have a high power of z * z, so what its rounding loses is put back.
    const F square = z * z, lost = fma(z, z, -square);
    F slope = 0;
#pragma unroll
    for (int k = kSingle ? 16 : 36; k; --k) {
      const F factor = F(0.25 / (k * (k + Order)));
      slope = factor * fma(slope, square, sum), sum = fma(sum * factor, square, F(1));
    }
    sum = fma(slope, lost, sum) * exp(-z) * (Order ? z / 2 : 1);
  } else {
    const F r = 1 / z;
#pragma unroll
    for (int k = kSingle ? 10 : 24; k; --k) {
      sum = fma(sum * F(((2 * k - 1) * (2 * k - 1) - 4 * Order) / (8. * k)), r, F(1));
    }
    sum = sum * F(0.3989422804014327) / sqrt(z);  // The first is 1 / sqrt(2 pi).
  }
  return Order ? sign(x) * sum : sum;
}

}  // namespace jaxops::special
