// NCCL's arithmetic. It averages floats by scaling each rank's input, and integers by dividing the sum.
#pragma once

#include "nccl/call.h"

namespace vgpu::nccl {

struct Reduction {
  ncclDataType_t type;
  ncclRedOp_t op;
  int ranks;
  bool is_last;                    // No other rank adds to this result.
  std::optional<uint64_t> factor;  // Of a premultiplied sum.

  // Combine a rank's input with what it has received, which is null for the first rank.
  void apply(char *result, const char *input, const char *received, uint64_t count) const;
};

}  // namespace vgpu::nccl
