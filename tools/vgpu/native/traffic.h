// Bytes on their way between two places: the links that count them, the faults that they meet, the time they take.
#pragma once

#include "clock.h"

namespace vgpu::traffic {

constexpr Picoseconds kMicrosecond = 1'000'000;
constexpr Picoseconds kLinkLatency = kMicrosecond, kCopyLatency = 2 * kMicrosecond, kLaunchLatency = 3 * kMicrosecond;
constexpr Picoseconds kEventNodeLatency = 4 * kMicrosecond;

// Whether events measure virtual time.
bool is_timed();

// Each end is a gpu or the host. Between two GPUs, a path that is not direct goes through host memory.
struct Path {
  int source, target;
  bool is_direct = true;
};

enum class Fault { kNone, kDrop, kCorrupt, kHang };
Fault fault_on(Path path);

// The last byte is an element's most significant, so no tolerance hides the damage.
inline void corrupt(char *bytes, uint64_t count) { bytes[count - 1] ^= 0x55; }

void count(Path path, uint64_t bytes);

// Book the path's links from `start` on, and return when the bytes arrive. With equal ends, it books that memory.
Picoseconds book(Path path, uint64_t bytes, Picoseconds start);

}  // namespace vgpu::traffic
