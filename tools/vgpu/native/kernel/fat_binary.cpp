#include "kernel/fat_binary.h"

#include <fatbinary_section.h>

#include <cstdint>

namespace vgpu {
namespace {

// NVIDIA declares only the wrapper. These two are as `fatbinary` of CUDA 13 writes them.
struct FatHeader {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t bytes;
};

struct FatEntry {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t bytes;
  uint32_t compressed_bytes, options, code_version, capability;
};

constexpr uint32_t kFatMagic = 0xba55ed50;
constexpr uint16_t kPtxKind = 1;

}  // namespace

const char *ptx_in_fat_binary(const void *wrapper, int capability) {
  const auto &[magic, version, data, others] = *static_cast<const __fatBinC_Wrapper_t *>(wrapper);
  const auto *header = reinterpret_cast<const FatHeader *>(data);
  if (magic != FATBINC_MAGIC || header->magic != kFatMagic) return nullptr;
  const char *next = reinterpret_cast<const char *>(header) + header->header_bytes, *ptx = nullptr;
  int newest = 0;
  for (const char *end = next + header->bytes; next < end;) {
    const auto &entry = *reinterpret_cast<const FatEntry *>(next);
    int needed = entry.capability;
    if (entry.kind == kPtxKind && !entry.compressed_bytes && newest < needed && needed <= capability) {
      ptx = next + entry.header_bytes, newest = needed;
    }
    next += entry.header_bytes + entry.bytes;
  }
  return ptx;
}

}  // namespace vgpu
