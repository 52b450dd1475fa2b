// PTX's types, and how a value gets out of a register and back in.
//
// These headers are compiled with every module, so they include nothing from the C++ library.
#pragma once

#include <fenv.h>

#include "abi.h"

namespace vgpu::ptx {

using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long;
using u16 = unsigned short;
using u128 = unsigned __int128;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using pred = bool;

template <int ExponentBits, int FractionBits>
struct Format {
  static constexpr int kFraction = FractionBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr u64 kSign = 1ul << (ExponentBits + FractionBits);
  static constexpr u64 kInfinity = kSign - (1ul << FractionBits);
  static constexpr u64 kQuietNan = kSign - 1;
};
using f16 = Format<5, 10>;
using bf16 = Format<8, 7>;
using f32 = Format<8, 23>;
using f64 = Format<11, 52>;

template <class T> concept Float = requires { T::kSign; };
template <class T, class U> constexpr bool kSame = __is_same(T, U);
template <class T> constexpr bool kSigned = T(-1) < T(0);
template <class T> constexpr u32 kWidth = sizeof(T) * 8;

// An instruction's modifiers. Those equal to kNone are defaults, or ask for less accuracy than they get here.
enum : u32 {
  kNone = 0, kRn = 0, kApprox = 0, kFull = 0, kLo = 0, kR = 0, kWrap = 0, kIdx = 0,
  kRz = 1 << 0, kRm = 1 << 1, kRp = 1 << 2,
  kRni = 1 << 3, kRzi = 1 << 4, kRmi = 1 << 5, kRpi = 1 << 6,
  kFtz = 1 << 7, kSat = 1 << 8, kRelu = 1 << 9, kNan = 1 << 10,
  kHi = 1 << 11, kWide = 1 << 12, kShiftamt = 1 << 13, kL = 1 << 14, kClamp = 1 << 15,
  kUp = 1 << 16, kDown = 1 << 17, kBfly = 1 << 18,
  kDirected = kRz | kRm | kRp,
};

inline u64 pack_halves(u64 low, u64 high) { return u16(low) | u32(high) << 16; }

template <Float T, u32 F>
inline u64 flush(u64 bits) {
  if constexpr (F & kFtz) return bits & T::kInfinity ? bits : bits & T::kSign;
  return bits;
}

// Round a double, once, to a narrower format.
template <Float T, u32 F>
u64 narrow(double value) {
  if (value != value) return T::kQuietNan;
  u64 bits = __builtin_bit_cast(u64, value), magnitude = bits & ~f64::kSign, sign = bits >> 63 ? T::kSign : 0;
  if (magnitude == f64::kInfinity) return sign | T::kInfinity;
  if (magnitude == 0) return sign;

  int exponent = int(magnitude >> 52) - f64::kBias + T::kBias;
  u64 significand = (magnitude & ((1ul << 52) - 1)) | 1ul << 52;
  int dropped = 52 - T::kFraction + (exponent < 1 ? 1 - exponent : 0);
  if (dropped > 54) dropped = 54;
  u64 kept = significand >> dropped, rest = significand - (kept << dropped), half = 1ul << (dropped - 1);

  bool away = F & (sign ? kRm : kRp);
  kept += F & kDirected ? away && rest : rest + (kept & 1) > half;
  // The significand's leading bit, and any carry out of it, add to the exponent.
  u64 result = (u64(exponent < 1 ? 0 : exponent - 1) << T::kFraction) + kept;
  if (result >= T::kInfinity) result = F & kDirected && !away ? T::kInfinity - 1 : T::kInfinity;
  return sign | result;
}

// A register's value. The 16-bit formats compute in double, which is too wide for rounding twice to matter.
template <class T, u32 F = kNone>
inline auto decode(u64 bits) {
  if constexpr (!Float<T>) {
    return T(bits);
  } else if constexpr (kSame<T, f64>) {
    return __builtin_bit_cast(double, flush<T, F>(bits));
  } else if constexpr (kSame<T, f32>) {
    return __builtin_bit_cast(float, u32(flush<T, F>(bits)));
  } else if constexpr (kSame<T, bf16>) {
    return double(__builtin_bit_cast(float, u32(flush<T, F>(bits) << 16)));
  } else {
    u64 magnitude = flush<T, F>(bits) & 0x7fff;
    double value = magnitude < 0x400 ? s64(magnitude) * 0x1p-24
                   : magnitude >= T::kInfinity ? __builtin_bit_cast(double, f64::kInfinity | magnitude << 42)
                                               : __builtin_bit_cast(double, (magnitude << 42) + (1008ul << 52));
    return __builtin_bit_cast(double, __builtin_bit_cast(u64, value) | (bits & T::kSign) << 48);
  }
}

// A result's bits. As on the hardware, only float64 keeps the payload of a NaN.
template <Float T, u32 F, class Value>
inline u64 encode(Value value) {
  if constexpr (F & kSat) value = value > 1 ? 1 : value > 0 ? value : 0;
  if constexpr (F & kRelu) value = value <= 0 ? 0 : value;
  if constexpr (kSame<T, f64>) {
    return flush<T, F>(__builtin_bit_cast(u64, double(value)));
  } else if constexpr (kSame<T, f32> && (kSame<Value, float> || !(F & kDirected))) {
    return value != value ? T::kQuietNan : flush<T, F>(__builtin_bit_cast(u32, float(value)));
  } else {
    return flush<T, F>(narrow<T, F>(value));
  }
}

// Apply an operation in the instruction's rounding mode. The volatiles keep it between the two mode changes.
template <u32 F, class Operation, class... Values>
inline auto rounded(Operation operation, Values... values) {
  if constexpr (F & kDirected) {
    fesetround(F & kRz ? FE_TOWARDZERO : F & kRm ? FE_DOWNWARD : FE_UPWARD);
    auto pinned = []<class Value>(Value value) { volatile Value copy = value; return Value(copy); };
    auto result = pinned(operation(pinned(values)...));
    fesetround(FE_TONEAREST);
    return result;
  } else {
    return operation(values...);
  }
}

// An integer as a double whose last bit records any that were lost, so that narrowing it still rounds only once.
template <class T>
inline double round_to_odd(T value) {
  bool negative = value < 0;
  u64 magnitude = negative ? -u64(value) : u64(value);
  if (magnitude >> 53) magnitude = (magnitude & ~0x7fful) | (magnitude & 0x7ff ? 0x800 : 0);
  return negative ? -double(magnitude) : double(magnitude);
}

template <class To, class Value>
inline u64 saturate(Value value) {
  constexpr To kMost = To(~0ul >> (64 - kWidth<To> + kSigned<To>)), kLeast = To(~kMost);
  return value >= Value(kMost) ? kMost : value <= Value(kLeast) ? kLeast : To(value);
}

template <class To, class From, u32 F>
inline u64 convert(u64 bits) {
  if constexpr (Float<From>) {
    // Here .ftz concerns float32 alone, on whichever side it is.
    double value = decode<From, kSame<From, f32> ? F : kNone>(bits);
    if constexpr (F & kRni) value = __builtin_nearbyint(value);
    if constexpr (F & kRzi) value = __builtin_trunc(value);
    if constexpr (F & kRmi) value = __builtin_floor(value);
    if constexpr (F & kRpi) value = __builtin_ceil(value);
    if constexpr (Float<To>) {
      return encode<To, kSame<To, f32> ? F : F & ~kFtz>(value);
    } else {
      if (value != value) return kSame<From, f64> || kWidth<To> == 64 ? To(1ul << (kWidth<To> - 1)) : 0;
      return saturate<To>(value);
    }
  } else if constexpr (kSame<To, f64>) {
    return encode<To, F>(rounded<F>([](From value) { return double(value); }, From(bits)));
  } else if constexpr (Float<To>) {
    return encode<To, F>(round_to_odd(From(bits)));
  } else {
    return F & kSat ? saturate<To>(__int128(From(bits))) : u64(To(From(bits)));
  }
}

}  // namespace vgpu::ptx
