// Which processes have lately given each GPU work, by the wall clock. NVML reports it.
#pragma once

#include <cstdint>
#include <vector>

namespace vgpu::utilization {

// NVML's sample period is between this and a second, depending on the GPU.
constexpr uint64_t kPeriodMicroseconds = 1'000'000 / 6;

struct Sample {
  int pid;
  uint64_t microseconds;  // Since 1970.
};

uint64_t now();
void note_work(int gpu);
// The latest of each living process that has worked since then.
std::vector<Sample> since(int gpu, uint64_t microseconds);

}  // namespace vgpu::utilization
