// How threads pass values: loads, stores and atomics at an address already checked, and exchanges within a warp.
//
// Strong accesses use the CPU's atomics, because another process may have the same device memory mapped.
#pragma once

#include "numbers.h"

namespace vgpu::ptx {

template <class T, bool Strong>
inline u64 load(const char *at) {
  if constexpr (Strong) return __atomic_load_n(reinterpret_cast<const T *>(at), __ATOMIC_SEQ_CST);
  return *reinterpret_cast<const T *>(at);
}

template <class T, bool Strong>
inline void store(char *at, u64 value) {
  if constexpr (Strong) __atomic_store_n(reinterpret_cast<T *>(at), T(value), __ATOMIC_SEQ_CST);
  else *reinterpret_cast<T *>(at) = T(value);
}

// Replace a value with a function of it, atomically, and return the old one.
template <class T, class Function>
inline u64 update(char *at, Function function) {
  T *cell = reinterpret_cast<T *>(at), old = load<T, true>(at);
  while (!__atomic_compare_exchange_n(cell, &old, T(function(old)), false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
  return old;
}

template <u32 F>
inline u64 shuffle(Thread &thread, u32 value, u32 operand, u32 bounds, u32 members, bool &valid) {
  int lane = thread.index % 32, offset = operand % 32, segment = bounds >> 8 & 31;
  int first = lane & segment, limit = first | (bounds & 31 & ~segment);
  int source = F & kUp ? lane - offset
               : F & kDown ? lane + offset
               : F & kBfly ? lane ^ offset
                           : first | (offset & ~segment);
  valid = F & kUp ? source >= limit : source <= limit;
  return thread.exchange(members, value)[valid ? source : lane];
}

inline u64 ballot(Thread &thread, bool vote, u32 members) {
  const u32 *votes = thread.exchange(members, vote);
  u64 ayes = 0;
  for (u32 lane = 0; lane < 32; ++lane) ayes |= u64(votes[lane]) << lane;
  return ayes;
}

}  // namespace vgpu::ptx
