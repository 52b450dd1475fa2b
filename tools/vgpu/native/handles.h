// Opaque handles. A stale one is recognised for as long as it has not been given out again.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "facts.h"
#include "failure.h"

namespace vgpu {

extern uintptr_t last_handle;

enum class Reuse { kNever, kAtOnce };

template <class Handle, class Object>
class Handles {
 public:
  explicit Handles(const char *kind, Reuse reuse = Reuse::kNever) : kind_(kind), reuse_(reuse) {}

  Handle add(std::shared_ptr<Object> object) {
    if (spare_.empty()) spare_.push_back(reinterpret_cast<Handle>(last_handle += 0x10));
    Handle handle = spare_.back();
    spare_.pop_back();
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
    if (reuse_ == Reuse::kAtOnce) spare_.push_back(handle);
  }

 private:
  const char *kind_;
  Reuse reuse_;
  std::vector<Handle> spare_;
  std::unordered_map<Handle, std::shared_ptr<Object>> objects_;
};

}  // namespace vgpu
