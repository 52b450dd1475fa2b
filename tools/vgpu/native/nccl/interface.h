// The network interface on which NCCL's ranks would meet. The stand-in sends nothing on it.
#pragma once

#include <cstdint>

namespace vgpu::nccl {

struct Interface {
  bool reaches(const Interface &other) const { return network == other.network || !(is_loopback || other.is_loopback); }

  uint64_t network;  // The namespace, which stands for a machine.
  bool is_loopback;
};

// The first call in a process chooses it for good, as NCCL does. If that finds none, every call throws.
Interface interface();

}  // namespace vgpu::nccl
