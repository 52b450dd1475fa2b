// Race detection for one piece of memory: for each range of bytes, the accesses that a later one could conflict with.
//
// A shadow lives on the world's heap, so that every process that maps the memory uses the same one.
#pragma once

#include <optional>

#include "clock.h"

namespace vgpu {

struct AccessKind {
  bool writes;
  bool strong;  // Atomic, or a volatile scalar. Two strong accesses never race.
  bool operator==(const AccessKind &) const = default;
};
constexpr AccessKind kPlainRead{false, false}, kPlainWrite{true, false};

struct PastAccess {
  PastAccess(const Actor &actor, AccessKind kind);
  bool operator==(const PastAccess &) const = default;
  std::string describe() const;

  const char *label;  // Equal labels have one address.
  Stamp stamp;
  uint32_t process;
  int block;
  AccessKind kind;
};

struct Conflict {
  PastAccess with;
  uint64_t begin, end;
};

class Shadow {
 public:
  // Note an access to bytes [begin, end), and return an earlier one that it races with, if there is any.
  std::optional<Conflict> record(uint64_t begin, uint64_t end, const PastAccess &access, const Clock &clock);

 private:
  // Each history applies from its key to the next one.
  using Histories = world::Map<uint64_t, world::Vector<PastAccess>>;
  Histories::iterator split_at(uint64_t offset);

  Histories histories_{{0, {}}};
};

}  // namespace vgpu
