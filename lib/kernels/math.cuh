// Scalar arithmetic with XLA's rules, where C++'s differ or are missing.
#pragma once

#include "kernels/types.cuh"

namespace jaxops {

// A program runs first on the fast path, where a function may leave out what only rare values need,
// and says what it relies on. If that fails for any element of a vector, the vector runs again in
// full. Where the fast path would have been enough the two forms agree to the bit, so a result does
// not depend on its neighbours, and comes out the same in every pass.
struct FastPath {
  bool sure = true;

  JAXOPS_FN void require(bool condition) { sure &= condition; }
};

constexpr f32 kLn2 = 0x1.62e430p-1f;
constexpr f32 kRound = 0x1.8p23f;  // Adding it leaves the nearest whole number in the low bits.

template <class T>
using Arithmetic = If<kFloat<T>, T, Wrapping<T>>;

// Left to see the narrow type, NVIDIA's assembler widens the negation of a 16-bit integer without
// wrapping it first.
template <class T>
JAXOPS_FN T wrapped(Arithmetic<T> x) {
  if constexpr (sizeof(T) < 4) x = hardware::once(x);
  return T(x);
}

template <class T>
JAXOPS_FN T plus(T a, T b) {
  return wrapped<T>(Arithmetic<T>(a) + Arithmetic<T>(b));
}

template <class T>
JAXOPS_FN T minus(T a, T b) {
  return wrapped<T>(Arithmetic<T>(a) - Arithmetic<T>(b));
}

template <class T>
JAXOPS_FN T times(T a, T b) {
  return wrapped<T>(Arithmetic<T>(a) * Arithmetic<T>(b));
}

template <class T>
JAXOPS_FN T negate(T a) {
  return wrapped<T>(-Arithmetic<T>(a));
}

template <class T>
JAXOPS_FN T invert(T a) {
  return kSame<T, bool> ? T(!a) : T(~Wrapping<T>(a));
}

template <class T>
JAXOPS_FN T magnitude(T a) {
  if constexpr (kFloat<T>) {
    return fabs(a);
  } else {
    return a > 0 ? a : negate(a);
  }
}

// Zeros and NaN are their own signs.
template <class T>
JAXOPS_FN T sign(T a) {
  return a > 0 ? T(1) : a < T(0) ? T(-1) : a;
}

// A quotient by 0 has all bits set, and the least integer over -1 wraps.
template <class T>
JAXOPS_FN T truncated_quotient(T a, T b) {
  return b == 0 ? T(-1) : kSigned<T> && b == T(-1) ? negate(a) : T(a / b);
}

template <class T>
JAXOPS_FN T truncated_remainder(T a, T b) {
  return b == 0 ? a : kSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

// A count that is negative, or too large, shifts every bit out.
template <class T>
JAXOPS_FN T shift_left(T a, T count) {
  return u64(count) < kBits<T> ? wrapped<T>(Wrapping<T>(a) << count) : T(0);
}

template <class T>
JAXOPS_FN T shift_right_logical(T a, T count) {
  return u64(count) < kBits<T> ? T(Unsigned<kBits<T>>(a) >> count) : T(0);
}

template <class T>
JAXOPS_FN T shift_right_arithmetic(T a, T count) {
  const bool is_negative = Unsigned<kBits<T>>(a) >> (kBits<T> - 1);
  return is_negative ? invert(shift_right_logical(invert(a), count))
                     : shift_right_logical(a, count);
}

template <class T>
JAXOPS_FN T maximum(T a, T b) {
  if constexpr (kFloat<T>) {
    return hardware::maximum(a, b);
  } else {
    return a > b ? a : b;
  }
}

template <class T>
JAXOPS_FN T minimum(T a, T b) {
  if constexpr (kFloat<T>) {
    return hardware::minimum(a, b);
  } else {
    return a < b ? a : b;
  }
}

// Unlike ?:, this works out both values first, so the compiler does not make it a branch.
template <class T>
JAXOPS_FN T select(bool condition, T then, T otherwise) {
  return condition ? then : otherwise;
}

template <class F>
JAXOPS_FN bool is_finite(F x) {
  return fabs(x) < infinity<F>();
}

// a / b, for a normal b and a finite result: the reciprocal and a step of Newton's method. It is
// exact where it can be, from a = 2**-102 up, and has none of a full division's branches.
JAXOPS_FN f32 quotient(f32 a, f32 b, f32 reciprocal) {
  const f32 estimate = a * reciprocal;
  return fmaf(fmaf(-estimate, b, a), reciprocal, estimate);
}

JAXOPS_FN f32 quotient(f32 a, f32 b) { return quotient(a, b, hardware::reciprocal_ftz(b)); }

// Near 1 the hardware's absolute error of 2**-22 is too much of the logarithm. There, three terms
// of the series for log2(1 + f) are good to 2**-17 of it.
JAXOPS_FN f32 near_one_log2(f32 x, f32 by_hardware) {
  const f32 f = x - 1;
  const f32 series = f * fmaf(f, fmaf(f, 1 / (3 * kLn2), -1 / (2 * kLn2)), 1 / kLn2);
  return fabsf(f) < 0x1p-5f ? series : by_hardware;
}

// The functions below take the type T whose accuracy is asked for. For a 16-bit T they use the
// hardware's approximations, whose errors are at most a sixtieth of its ulp.

template <class T, bool Fast, class F>
JAXOPS_FN F divide(F a, F b, FastPath& fast) {
  if constexpr (kHalf<T>) {
    return hardware::divide(a, b);
  } else if constexpr (kSame<T, f32>) {
    // Every rare case ends in NaN. So does a subnormal reciprocal, for which 4 * b overflows.
    const f32 reciprocal = fmaf(4 * b, 0, hardware::reciprocal_ftz(b));
    const f32 result = copysignf(quotient(a, b, reciprocal), a * reciprocal);
    fast.require(result == result);
    return Fast || result == result ? result : a / b;
  } else {
    return a / b;
  }
}

template <class T, class F>
JAXOPS_FN F square_root(F x) {
  if constexpr (kHalf<T>) {
    return hardware::sqrt(x);
  } else {
    return sqrt(x);
  }
}

template <class T, class F>
JAXOPS_FN F exponential(F x) {
  if constexpr (kHalf<T>) {
    const f32 root = hardware::exp2_ftz(x * (0.5f / kLn2));  // Its square may be subnormal.
    return root * root;
  } else {
    return exp(x);
  }
}

// x = m * 2**e, with m in about [sqrt(1/2), sqrt(2)], if x is normal. If not, e is not finite.
struct Split {
  f32 m, e;

  JAXOPS_FN explicit Split(f32 x) {
    const f32 rounded = hardware::log2_ftz(x) + kRound;
    m = bit_cast<f32>(bit_cast<u32>(x) - (bit_cast<u32>(rounded) << 23));
    e = rounded - kRound;
  }
};

template <class T, bool Fast, class F>
JAXOPS_FN F logarithm(F x, FastPath& fast) {
  if constexpr (kSame<T, f32>) {
    // log(1 + f) = 2 atanh(q) = f - q (f - s P(s)), where q = f / (2 + f) and s = q * q. P is the
    // minimax fit, good to 2**-30 of the logarithm; the whole is within 1.5 ulp.
    const auto [m, e] = Split(x);
    const f32 f = m - 1, q = f * hardware::reciprocal_ftz(m + 1), s = q * q;
    const f32 fit = fmaf(s, fmaf(s, 0x1.31e0dap-2f, 0x1.995ed4p-2f), 0x1.55557ap-1f);
    fast.require(is_finite(e));
    return Fast || is_finite(e) ? fmaf(e, kLn2, fmaf(q, fmaf(s, fit, -f), f)) : log(x);
  } else if constexpr (kHalf<T>) {
    return near_one_log2(x, hardware::log2(x)) * kLn2;
  } else {
    return log(x);
  }
}

template <class T, class F>
JAXOPS_FN F hyperbolic_tangent(F x) {
  if constexpr (kHalf<T>) {
    const f32 e = hardware::exp2_ftz(fabsf(x) * (2 / kLn2));
    const f32 far = copysignf(fmaf(hardware::reciprocal_ftz(e + 1), -2, 1), x);
    return fabsf(x) < 0x1p-4f ? x * fmaf(x * x, -1.0f / 3, 1) : far;  // Near 0 the other cancels.
  } else {
    return tanh(x);
  }
}

template <class T, class F>
JAXOPS_FN F logistic(F x) {
  // e is at most 1, so the far left tail is not lost to overflow.
  const F e = exponential<T>(-fabs(x)), numerator = x < 0 ? e : F(1);
  if constexpr (kHalf<T>) {
    return numerator * hardware::reciprocal_ftz(1 + e);
  } else if constexpr (kSame<T, f32>) {
    return quotient(numerator, 1 + e);
  } else {
    return numerator / (1 + e);
  }
}

}  // namespace jaxops
