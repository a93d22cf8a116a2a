// The element types of arrays, the registers that hold them, and conversions between them.
#pragma once

#include "kernels/float8.cuh"
#include "kernels/hardware.cuh"

namespace jaxops {

// Types that exist in memory alone. Programs see the floats as f32 and the masks as u32.
struct f16;
struct bf16;
struct f8e4m3fn;
struct f8e5m2;
struct u2;
struct u4;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool Condition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool Condition, class Then, class Else>
using If = typename Choice<Condition, Then, Else>::Type;

template <class T>
constexpr bool kHalf = kSame<T, f16> || kSame<T, bf16>;
template <class T>
constexpr bool kFloat8 = kSame<T, f8e4m3fn> || kSame<T, f8e5m2>;
template <class T>
constexpr bool kFloat = kHalf<T> || kSame<T, f32> || kSame<T, f64>;
template <class T>
constexpr bool kSigned = T(-1) < T(0);

template <class T>
using Register = If<kHalf<T> || kFloat8<T>, f32, If<kSame<T, u2> || kSame<T, u4>, u32, T>>;

template <class T>
constexpr int kBits = kSame<T, u2>   ? 2
                      : kSame<T, u4> ? 4
                      : kFloat8<T>   ? 8
                      : kHalf<T>     ? 16
                                     : 8 * sizeof(Register<T>);

// The smallest unsigned type of at least this many bits, or u64.
template <int Bits>
using Unsigned = If<Bits <= 8, u8, If<Bits <= 16, u16, If<Bits <= 32, u32, u64>>>;

// Where arithmetic on the integer T wraps, free of C++'s promotion to a signed int.
template <class T>
using Wrapping = If<sizeof(T) == 8, u64, u32>;

template <class T>
constexpr T kLargest = T(~0ull >> (64 - kBits<T> + kSigned<T>));
template <class T>
constexpr T kLowest = T(~kLargest<T>);

template <class F>
JAXOPS_FN F infinity() {
  return bit_cast<f32>(0x7f800000u);
}

template <class F>
JAXOPS_FN F not_a_number() {
  return bit_cast<f32>(0x7fffffffu);
}

// The value whose representation is the low kBits<T> of `bits`.
template <class T, class Bits>
JAXOPS_FN Register<T> decode(Bits bits) {
  if constexpr (kSame<T, f16>) {
    return hardware::from_f16(u16(bits));
  } else if constexpr (kSame<T, bf16>) {
    return bit_cast<f32>(u32(bits) << 16);
  } else if constexpr (kFloat8<T>) {
    return Float8<kSame<T, f8e5m2>>::decode(u8(bits));
  } else if constexpr (kBits<T> < 8) {
    return bits & ((1u << kBits<T>)-1);
  } else if constexpr (kSame<T, bool>) {
    return u8(bits) != 0;
  } else {
    return bit_cast<T>(Unsigned<kBits<T>>(bits));
  }
}

template <class T>
JAXOPS_FN u32 encode_pair(f32 low, f32 high) {
  if constexpr (kFloat8<T>) return Float8<kSame<T, f8e5m2>>::encode_pair(low, high);
  return kSame<T, f16> ? hardware::to_f16_pair(low, high) : hardware::to_bf16_pair(low, high);
}

template <class T>
JAXOPS_FN Unsigned<kBits<T>> encode(Register<T> value) {
  if constexpr (kHalf<T> || kFloat8<T>) {
    return Unsigned<kBits<T>>(encode_pair<T>(value, 0));
  } else if constexpr (kBits<T> <= 8) {
    return u8(value);
  } else {
    return bit_cast<Unsigned<kBits<T>>>(value);
  }
}

// The integer To nearest to x, which is truncated toward zero first. NaN gives 0.
template <class To, class From>
JAXOPS_FN To saturate(From x) {
  if constexpr (kFloat<From>) {
    if (x != x) return 0;
    return x <= From(kLowest<To>) ? kLowest<To> : x >= From(kLargest<To>) ? kLargest<To> : To(x);
  } else {
    if constexpr (kSigned<From>) {
      if (x < 0) return i64(x) < i64(kLowest<To>) ? kLowest<To> : To(x);
    }
    return u64(x) > u64(kLargest<To>) ? kLargest<To> : To(x);
  }
}

// XLA's conversion: floats round, integers wrap, and a float saturates to an integer.
template <class To, class From>
JAXOPS_FN Register<To> convert(From x) {
  if constexpr (kSame<To, bf16>) {
    return bit_cast<f32>(encode_pair<To>(0, f32(x)));
  } else if constexpr (kHalf<To> || kFloat8<To>) {
    return decode<To>(encode<To>(f32(x)));
  } else if constexpr (kFloat<From> && !kFloat<To> && !kSame<To, bool>) {
    return saturate<To>(x);
  } else {
    return To(x);
  }
}

}  // namespace jaxops
