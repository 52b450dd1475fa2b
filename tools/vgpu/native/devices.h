// The GPUs that CUDA shows this process, and their peer access.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace vgpu::devices {

constexpr int kHost = -1;  // In place of a gpu: host memory.

// The gpu of each CUDA ordinal, after CUDA_DEVICE_ORDER and CUDA_VISIBLE_DEVICES.
const std::vector<int> &visible();
int gpu_of(int ordinal);
int ordinal_of(int gpu);  // -1 if it is hidden.
std::string name(int gpu);

// The calling thread's device.
int current();
void select(int ordinal);

bool can_access_peer(int gpu, int peer);
bool has_peer_access(int gpu, int peer);
void enable_peer_access(int gpu, int peer);
void disable_peer_access(int gpu, int peer);

// Whether copies between the two are direct, which takes peer access in either direction.
bool connected(int gpu, int peer);

}  // namespace vgpu::devices
