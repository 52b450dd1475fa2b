// Race detection for one allocation: for each range of bytes, the accesses that a later one could conflict with.
#pragma once

#include <map>
#include <optional>

#include "scheduler.h"

namespace vgpu {

struct AccessKind {
  bool writes;
  bool strong;  // Atomic or volatile. Two strong accesses never race.
  bool operator==(const AccessKind &) const = default;
};
constexpr AccessKind kPlainRead{false, false}, kPlainWrite{true, false};

struct PastAccess {
  Stamp stamp;
  AccessKind kind;
  Label label;
  bool operator==(const PastAccess &) const = default;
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
  using Histories = std::map<uint64_t, std::vector<PastAccess>>;
  Histories::iterator split_at(uint64_t offset);

  Histories histories_{{0, {}}};
};

}  // namespace vgpu
