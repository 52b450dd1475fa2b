// Opaque handles that are never reused, so that a stale one is always recognised.
#pragma once

#include <memory>
#include <unordered_map>

#include "facts.h"
#include "failure.h"

namespace vgpu {

inline uintptr_t last_handle = 0x1000;  // Above the values that name default streams.

template <class Handle, class Object>
class Handles {
 public:
  explicit Handles(const char *kind) : kind_(kind) {}

  Handle add(std::shared_ptr<Object> object) {
    auto handle = reinterpret_cast<Handle>(last_handle += 0x10);
    objects_[handle] = std::move(object);
    return handle;
  }

  const std::shared_ptr<Object> &at(Handle handle) const {
    auto found = objects_.find(handle);
    if (found == objects_.end()) {
      misuse(cudaErrorInvalidResourceHandle, concat("the ", kind_, " was destroyed, or never created"));
    }
    return found->second;
  }

  void remove(Handle handle) {
    at(handle);
    objects_.erase(handle);
  }

 private:
  const char *kind_;
  std::unordered_map<Handle, std::shared_ptr<Object>> objects_;
};

}  // namespace vgpu
