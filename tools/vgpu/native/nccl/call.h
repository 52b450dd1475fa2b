// One rank's call of a collective, a send or a receive.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstdint>
#include <optional>
#include <string>

namespace vgpu::nccl {

// Makes the present NCCL call return a code. The problem, if there is one, is reported.
struct Error {
  ncclResult_t code;
  std::string problem;
};

enum class Kind { kAllReduce, kReduce, kBroadcast, kReduceScatter, kAllGather, kSend, kReceive };

// What the ranks must agree on.
struct Signature {
  Kind kind;
  uint64_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  int peer = 0;  // The root, or the other end.

  bool is_collective() const { return kind != Kind::kSend && kind != Kind::kReceive; }
  bool operator==(const Signature &) const = default;
};

// What a rank multiplies its input by, in a premultiplied sum.
struct Scalar {
  ncclDataType_t type;
  uint64_t bits, address;  // With an address, it is read when the call runs.
};

struct Call : Signature {
  uint64_t input, output;
  std::optional<Scalar> scalar = {};
};

inline const char *name_of(Kind kind) {
  constexpr const char *kNames[] = {"ncclAllReduce", "ncclReduce", "ncclBroadcast", "ncclReduceScatter",
                                    "ncclAllGather", "ncclSend",   "ncclRecv"};
  return kNames[int(kind)];
}

inline uint64_t size_of(ncclDataType_t type) {
  constexpr uint64_t kSizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kSizes[type];
}

}  // namespace vgpu::nccl
