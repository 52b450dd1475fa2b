// PTX's logic, shifts and bit fields. A register's bits above its type's width are arbitrary, here as everywhere.
#pragma once

#include "numbers.h"

namespace vgpu::ptx {

template <class T> inline u64 zero_extend(u64 a) { return a & ~0ul >> (64 - kWidth<T>); }
inline u64 low_bits(u32 count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }

template <class T, u32 F> inline u64 op_and(u64 a, u64 b) { return a & b; }
template <class T, u32 F> inline u64 op_or(u64 a, u64 b) { return a | b; }
template <class T, u32 F> inline u64 op_xor(u64 a, u64 b) { return kSame<T, pred> ? (a ^ b) & 1 : a ^ b; }
template <class T, u32 F> inline u64 op_not(u64 a) { return kSame<T, pred> ? !a : ~a; }
template <class T, u32 F> inline u64 op_shl(u64 a, u32 count) { return count >= kWidth<T> ? 0 : a << count; }
template <class T, u32 F> inline u64 op_popc(u64 a) { return __builtin_popcountl(zero_extend<T>(a)); }

template <class T, u32 F>
inline u64 op_shr(u64 a, u32 count) {
  if (count >= kWidth<T>) return T(a) < 0 ? ~0ul : 0;
  return T(a) >> count;
}

template <class T, u32 F>
inline u64 op_shf(u32 low, u32 high, u32 count) {
  count = F & kClamp ? (count < 32 ? count : 32) : count % 32;
  u64 both = u64(high) << 32 | low;
  return F & kL ? both << count >> 32 : both >> count;
}

template <class T, u32 F>
inline u64 op_clz(u64 a) {
  return T(a) ? __builtin_clzl(zero_extend<T>(a)) - (64 - kWidth<T>) : kWidth<T>;
}

template <class T, u32 F>
inline u64 op_bfind(u64 a) {
  u64 leading = op_clz<T, F>(T(a) < 0 ? ~a : a);
  return leading == kWidth<T> ? ~0u : F & kShiftamt ? leading : kWidth<T> - 1 - leading;
}

template <class T, u32 F>
inline u64 op_brev(u64 a) {
  u64 reversed = 0;
  for (u32 bit = 0; bit < kWidth<T>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
  return reversed;
}

template <class T, u32 F>
inline u64 op_bfe(u64 a, u8 position, u8 length) {
  u64 field = op_shr<T, F>(a, position) & low_bits(length);
  bool negative = kSigned<T> && length && op_shr<T, F>(a, position + length - 1) & 1;
  return negative ? field | ~low_bits(length) : field;
}

template <class T, u32 F>
inline u64 op_bfi(u64 field, u64 base, u8 position, u8 length) {
  u64 mask = op_shl<T, F>(low_bits(length), position);
  return (base & ~mask) | (op_shl<T, F>(field, position) & mask);
}

template <class T, u32 F>
inline u64 op_prmt(u32 low, u32 high, u32 selectors) {
  u64 bytes = u64(high) << 32 | low;
  auto pick = [&](u32 index) {
    u32 selector = selectors >> 4 * index;
    s8 byte = bytes >> 8 * (selector & 7);
    return u64(u8(selector & 8 ? byte >> 7 : byte)) << 8 * index;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

template <class T, u32 F>
inline u64 op_lop3(u64 a, u64 b, u64 c, u64 truth_table) {
  u64 result = 0;
  for (u32 row = 0; row < 8; ++row) {
    if (truth_table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

}  // namespace vgpu::ptx
