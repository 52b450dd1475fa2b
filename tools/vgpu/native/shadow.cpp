#include "shadow.h"

#include <cstring>
#include <set>

#include "facts.h"

namespace vgpu {
namespace {

const char *intern(const std::string &label) {
  auto &labels = world::root<world::Map<std::string_view, const char *>>(world::Root::kLabels);
  if (auto found = labels.find(label); found != labels.end()) return found->second;
  const char *copy = std::strcpy(static_cast<char *>(world::allocate(label.size() + 1)), label.c_str());
  return labels[copy] = copy;
}

// A process takes its GPU work with it, and any host may have seen it end.
bool has_ended(uint32_t process) {
  static auto &ended = *new std::set<uint32_t>;
  if (!ended.contains(process) && !world::is_alive(process)) ended.insert(process);
  return ended.contains(process);
}

bool kinds_conflict(AccessKind a, AccessKind b) { return (a.writes || b.writes) && !(a.strong && b.strong); }

// Whether whatever conflicts with `older` also conflicts with `newer`, so that it is enough to remember `newer`.
bool supersedes(AccessKind newer, AccessKind older) {
  return (newer.writes || !older.writes) && (!newer.strong || older.strong);
}

}  // namespace

PastAccess::PastAccess(const Actor &actor, AccessKind kind)
    : label(intern(*actor.label)), stamp(actor.stamp), process(world::this_process()), block(actor.block), kind(kind) {}

std::string PastAccess::describe() const {
  return concat(block < 0 ? "" : concat("block ", block, " of "), label,
                process == world::this_process() ? "" : " in another process", kind.writes ? " writes" : " reads");
}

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
      if (!conflict && !has_ended(past.process)) conflict = Conflict{past, offset, range_end};
      else if (conflict && conflict->with == past && conflict->end == offset) conflict->end = range_end;
    }
    std::erase_if(history, [&](auto &past) { return clock.covers(past.stamp) && supersedes(access.kind, past.kind); });
    history.push_back(access);
    bool same_as_previous = range != first && std::prev(range)->second == history;
    range = same_as_previous ? histories_.erase(range) : std::next(range);
  }
  return conflict;
}

}  // namespace vgpu
