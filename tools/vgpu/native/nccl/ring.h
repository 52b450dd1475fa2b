// The ring of a communicator, and what one rank does on it for each call.
#pragma once

#include <vector>

#include "nccl/call.h"

namespace vgpu::nccl {

using Speeds = std::vector<std::vector<int64_t>>;  // From rank to rank, and 0 where there is no direct path.

// The order of the ranks that has the fewest hops through the host, and then the fastest slowest direct hop.
std::vector<int> widest_ring(const Speeds &speeds);

constexpr int kNobody = -1;

// Take a piece from a rank, from the input, or from both and reduce them; then store it, pass it on, or both.
struct Move {
  int from, to;
  uint64_t input, output;  // Addresses, or 0.
  uint64_t count;
};

std::vector<Move> moves_for(const Call &call, const std::vector<int> &ring, int rank, uint64_t piece_bytes);

}  // namespace vgpu::nccl
