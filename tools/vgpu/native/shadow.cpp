#include "shadow.h"

namespace vgpu {
namespace {

bool kinds_conflict(AccessKind a, AccessKind b) { return (a.writes || b.writes) && !(a.strong && b.strong); }

// Whether whatever conflicts with `older` also conflicts with `newer`, so that it is enough to remember `newer`.
bool supersedes(AccessKind newer, AccessKind older) {
  return (newer.writes || !older.writes) && (!newer.strong || older.strong);
}

}  // namespace

Shadow::Histories::iterator Shadow::split_at(uint64_t offset) {
  auto next = histories_.upper_bound(offset), containing = std::prev(next);
  return containing->first == offset ? containing : histories_.emplace_hint(next, offset, containing->second);
}

std::optional<Conflict> Shadow::record(uint64_t begin, uint64_t end, const PastAccess &access, const Clock &clock) {
  std::optional<Conflict> conflict;
  auto first = split_at(begin), last = split_at(end);
  for (auto range = first; range != last;) {
    auto &[offset, history] = *range;
    uint64_t range_end = std::next(range)->first;
    for (const PastAccess &past : history) {
      if (clock.covers(past.stamp) || !kinds_conflict(past.kind, access.kind)) continue;
      if (!conflict) conflict = Conflict{past, offset, range_end};
      else if (conflict->with == past && conflict->end == offset) conflict->end = range_end;
    }
    std::erase_if(history, [&](auto &past) { return clock.covers(past.stamp) && supersedes(access.kind, past.kind); });
    history.push_back(access);
    bool same_as_previous = range != first && std::prev(range)->second == history;
    range = same_as_previous ? histories_.erase(range) : std::next(range);
  }
  return conflict;
}

}  // namespace vgpu
