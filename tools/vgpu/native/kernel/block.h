// One block of a running kernel: its threads, its shared memory, and their barriers.
#pragma once

#include "kernel/agent.h"
#include "kernel/fiber.h"
#include "kernel/module.h"

namespace vgpu {

struct LaunchAttributes {
  auto operator<=>(const LaunchAttributes &) const = default;

  bool is_remote = false;     // In the remote memory-sync domain, which changes only the speed of fences.
  bool is_dependent = false;  // It may start before the kernel ahead of it has ended.
};

// Everything that cuLaunchKernel was given.
struct Launch {
  std::shared_ptr<const Module> module;
  const KernelCode *code;
  Dim3 grid, block;
  u32 shared_bytes;
  std::vector<char> parameters;
  LaunchAttributes attributes;
};

inline u64 volume(Dim3 size) { return u64(size.x) * size.y * size.z; }

class Block {
 public:
  enum class Status { kWorking, kPolling, kHung, kEnded };

  Block(const Launch &launch, Agent &agent, u64 index, const Operation *prerequisite);
  ~Block();

  // Give each thread that can run a turn. Throws KernelFault.
  void advance();

  Agent &agent;
  Status status = Status::kWorking;
  u64 polled_address = 0;
  bool has_read_time = false;
  // Once it has let dependent kernels start, or has ended: what they may rely on.
  std::optional<Clock> trigger;

 private:
  class GpuThread;

  void run_without_pausing();
  void run_ready_threads();
  void pull_trigger();
  void open_prerequisite();
  void open_barrier();
  void open_warp_exchanges();

  const Launch &launch_;
  const Operation *prerequisite_;  // Null if the kernel overtakes nothing.
  bool has_awaited_ = false;
  const Dim3 position_;
  std::vector<char> shared_;
  std::vector<GpuThread> threads_;
  std::vector<GpuThread *> ready_, running_, awaiting_;
  u32 at_barrier_ = 0, at_exchange_ = 0, ended_ = 0, barrier_votes_ = 0;
  Picoseconds last_pair_time_ = 0;
  bool has_polled_ = false;           // Since the last progress. A loop that polls may pass through barriers too.
  std::optional<KernelFault> fault_;  // An exception cannot leave a fiber.
};

}  // namespace vgpu
