// Names for memory that are the same in every process, wherever each has it mapped.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace vgpu {

struct Identity {
  using Object = std::pair<uint64_t, uint64_t>;

  // A name that nothing else in the session has.
  static Identity unique();
  // The file behind a shared mapping, if the address is in one.
  static std::optional<Identity> of_shared_mapping(uint64_t address);

  Object object;
  uint64_t offset;  // Of the first byte, within the object.
};

}  // namespace vgpu
