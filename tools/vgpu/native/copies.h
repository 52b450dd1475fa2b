// Copies and memsets, following the runtime's "API synchronization behavior".
#pragma once

#include "streams.h"

namespace vgpu::copies {

// Rows of bytes at a fixed pitch. An ordinary copy is one row.
struct Rows {
  const void *start;
  uint64_t pitch;
};

struct Request {
  Rows target, source;
  uint64_t width, height;
  cudaMemcpyKind kind;
  bool is_async;
};

void copy(const Request &request, Stream &stream);
void fill(void *target, int value, uint64_t count, Stream &stream, bool is_async);

}  // namespace vgpu::copies
