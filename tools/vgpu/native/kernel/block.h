// One block of a running kernel: its threads, its shared memory, and their barriers.
#pragma once

#include "kernel/fiber.h"
#include "kernel/footprint.h"
#include "kernel/module.h"

namespace vgpu {

// Everything that cuLaunchKernel was given.
struct Launch {
  std::shared_ptr<const Module> module;
  const KernelCode *code;
  Dim3 grid, block;
  u32 shared_bytes;
  std::vector<char> parameters;
  u64 max_resident_blocks;
};

inline u64 volume(Dim3 size) { return u64(size.x) * size.y * size.z; }

class Block {
 public:
  Block(const Launch &launch, Footprint &footprint, u64 index);
  ~Block();

  // Give each thread that can run a turn, and return whether all have ended. Throws KernelFault.
  bool advance();

  // Whether the last turn left a thread polling, and ended none.
  bool is_polling() const { return polling_; }

 private:
  class GpuThread;

  void run_without_pausing();
  bool open_barrier();
  bool open_warp_exchanges();

  const Launch &launch_;
  Footprint &footprint_;
  const Dim3 position_;
  std::vector<char> shared_;
  std::vector<GpuThread> threads_;
  u32 barrier_votes_ = 0;
  bool polling_ = false;
  std::optional<KernelFault> fault_;  // An exception cannot leave a fiber.
};

}  // namespace vgpu
