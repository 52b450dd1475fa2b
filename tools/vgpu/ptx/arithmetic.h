// PTX's arithmetic and comparisons, from register bits to register bits.
#pragma once

#include "numbers.h"

namespace vgpu::ptx {

template <Float T, u32 F, class Operation, class... Bits>
inline u64 compute(Operation operation, Bits... operands) {
  return encode<T, F>(rounded<F>(operation, decode<T, F>(operands)...));
}

template <class T, u32 F>
inline u64 op_add(u64 a, u64 b) {
  if constexpr (Float<T>) return compute<T, F>([](auto x, auto y) { return x + y; }, a, b);
  else return F & kSat ? saturate<T>(__int128(T(a)) + T(b)) : a + b;
}

template <class T, u32 F>
inline u64 op_sub(u64 a, u64 b) {
  if constexpr (Float<T>) return compute<T, F>([](auto x, auto y) { return x - y; }, a, b);
  else return F & kSat ? saturate<T>(__int128(T(a)) - T(b)) : a - b;
}

template <class T, u32 F>
inline u64 op_mul(u64 a, u64 b) {
  if constexpr (Float<T>) return compute<T, F>([](auto x, auto y) { return x * y; }, a, b);
  else if constexpr (F & kHi) return u128(T(a)) * u128(T(b)) >> kWidth<T>;
  else return u64(T(a)) * u64(T(b));
}

// x * y + z for the 16-bit formats, rounded to odd so that narrowing it rounds only once. The product is exact.
inline double fused_to_odd(double x, double y, double z) {
  double product = x * y, sum = product + z, absorbed = sum - product;
  double error = (product - (sum - absorbed)) + (z - absorbed);
  u64 bits = __builtin_bit_cast(u64, sum);
  if (!__builtin_isfinite(sum) || error == 0 || bits & 1) return sum;
  return __builtin_bit_cast(double, (error > 0) == (sum > 0) ? bits + 1 : bits - 1);
}

template <Float T, u32 F>
inline u64 op_fma(u64 a, u64 b, u64 c) {
  auto fused = [](auto x, auto y, auto z) {
    if constexpr (kSame<T, f32>) return __builtin_fmaf(x, y, z);
    else if constexpr (kSame<T, f64>) return __builtin_fma(x, y, z);
    else return fused_to_odd(x, y, z);
  };
  return compute<T, F>(fused, a, b, c);
}

template <class T, u32 F>
inline u64 op_mad(u64 a, u64 b, u64 c) {
  if constexpr (Float<T>) return op_fma<T, F>(a, b, c);
  else return op_add<T, F & kSat>(op_mul<T, F>(a, b), c);
}

// A GPU does not trap on a zero divisor or on overflow, so the CPU must not see either.
template <class T, u32 F>
inline u64 op_div(u64 a, u64 b) {
  if constexpr (Float<T>) return compute<T, F>([](auto x, auto y) { return x / y; }, a, b);
  else return T(b) == 0 ? ~0ul : kSigned<T> && T(b) == T(-1) ? -a : u64(T(a) / T(b));
}

template <class T, u32 F>
inline u64 op_rem(u64 a, u64 b) {
  return T(b) == 0 ? ~0ul : kSigned<T> && T(b) == T(-1) ? 0 : u64(T(a) % T(b));
}

template <class T>
inline u64 add_with_carry(u64 a, u64 b, u64 &carry) {
  constexpr u64 kMask = ~0ul >> (64 - kWidth<T>);
  u128 sum = u128(a & kMask) + (b & kMask) + carry;
  carry = sum >> kWidth<T>;
  return sum;
}

template <class T>
inline u64 subtract_with_borrow(u64 a, u64 b, u64 &borrow) {
  u64 carry = !borrow, difference = add_with_carry<T>(a, ~b, carry);
  borrow = !carry;
  return difference;
}

enum Outcome : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T, u32 F>
inline Outcome compare(u64 a, u64 b) {
  auto x = decode<T, F>(a), y = decode<T, F>(b);
  return x < y ? kLess : x > y ? kGreater : x == y ? kEqual : kUnordered;
}

// For floats a number beats a NaN unless .NaN is given, and -0 is less than +0.
template <class T, u32 F, Outcome Wanted>
inline u64 extreme(u64 a, u64 b) {
  Outcome outcome = compare<T, F>(a, b);
  if constexpr (Float<T>) {
    auto x = decode<T, F>(a), y = decode<T, F>(b);
    if (outcome == kUnordered) return F & kNan ? T::kQuietNan : encode<T, F>(x != x ? y : x);
    if (outcome == kEqual) outcome = a & T::kSign ? kLess : kGreater;
    return flush<T, F>(outcome == Wanted ? a : b);
  }
  return outcome == Wanted ? a : b;
}

template <class T, u32 F> inline u64 op_min(u64 a, u64 b) { return extreme<T, F, kLess>(a, b); }
template <class T, u32 F> inline u64 op_max(u64 a, u64 b) { return extreme<T, F, kGreater>(a, b); }
template <class T, u32 F> inline u64 op_selp(u64 a, u64 b, u64 condition) { return condition ? a : b; }
template <class T, u32 F> inline u64 op_inc(u64 old, u64 limit) { return T(old) >= T(limit) ? 0 : old + 1; }
template <class T, u32 F> inline u64 op_dec(u64 old, u64 limit) { return !old || T(old) > T(limit) ? limit : old - 1; }

template <class T, u32 F>
inline u64 op_neg(u64 a) {
  if constexpr (Float<T>) return flush<T, F>(a) ^ T::kSign;
  else return -a;
}

template <class T, u32 F>
inline u64 op_abs(u64 a) {
  if constexpr (Float<T>) return flush<T, F>(a) & ~T::kSign;
  else return T(a) < 0 ? -a : a;
}

template <Float T, u32 F>
inline u64 op_copysign(u64 sign, u64 magnitude) { return (sign & T::kSign) | (magnitude & ~T::kSign); }

template <Float T, u32 F>
inline u64 op_rcp(u64 a) { return compute<T, F>([](auto x) { return 1 / x; }, a); }

#define VGPU_REAL_FUNCTION(name, expression) \
  template <Float T, u32 F>                  \
  inline u64 op_##name(u64 a) { return compute<T, F>([](double x) { return expression; }, a); }

VGPU_REAL_FUNCTION(sqrt, __builtin_sqrt(x))
VGPU_REAL_FUNCTION(rsqrt, 1 / __builtin_sqrt(x))
VGPU_REAL_FUNCTION(ex2, __builtin_exp2(x))
VGPU_REAL_FUNCTION(lg2, __builtin_log2(x))
VGPU_REAL_FUNCTION(sin, __builtin_sin(x))
VGPU_REAL_FUNCTION(cos, __builtin_cos(x))
VGPU_REAL_FUNCTION(tanh, __builtin_tanh(x))

}  // namespace vgpu::ptx
