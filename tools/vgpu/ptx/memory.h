// How threads pass values: plain accesses at an address already checked, strong ones, and exchanges within a warp.
#pragma once

#include "numbers.h"

namespace vgpu::ptx {

template <class T>
inline u64 load(const char *at) { return *reinterpret_cast<const T *>(at); }

template <class T>
inline void store(char *at, u64 value) { *reinterpret_cast<T *>(at) = T(value); }

// Replace a value with a function of it, atomically, and return the old one.
template <class Function>
inline u64 modify(Thread &thread, Space space, u64 address, u32 size, Access access, Ordering ordering, Function function) {
  struct Adapter final : Update {
    explicit Adapter(Function function) : function(function) {}
    u64 operator()(u64 old) const override { return function(old); }
    Function function;
  } update(function);
  return thread.strong(space, address, size, access, ordering, &update);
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
