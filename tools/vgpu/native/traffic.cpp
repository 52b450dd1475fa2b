#include "traffic.h"

#include "devices.h"
#include "facts.h"
#include "journal.h"

namespace vgpu::traffic {
namespace {

using devices::kHost;

// When one link is busy, as disjoint intervals. Transfers are not booked in the order of their virtual times, so each
// fills the gaps that others have left. A link's work then ends at the same time in whichever order it is booked.
class Calendar {
 public:
  Picoseconds book(Picoseconds start, Picoseconds duration) {
    auto next = busy_.upper_bound(start);
    bool extends = next != busy_.begin() && std::prev(next)->second >= start;
    Picoseconds &end = (extends ? std::prev(next) : busy_.emplace_hint(next, start, start))->second;
    for (end += duration; next != busy_.end() && next->first < end; next = busy_.erase(next)) {
      end += next->second - next->first;
    }
    Picoseconds finish = end;
    if (busy_.size() > kRemembered) busy_.erase(busy_.begin());
    return finish;
  }

 private:
  static constexpr size_t kRemembered = 8192;
  world::Map<Picoseconds, Picoseconds> busy_;
};

struct Route {
  struct Link {
    int number;
    double picoseconds_per_byte;
  };
  std::vector<uint64_t *> counters;
  std::vector<Link> links;
  Fault fault = Fault::kNone;
};

Route look_up_route(int source, int target) {
  auto fact = [&](const std::string &name) {
    return facts::list(concat(source == kHost ? "host." : facts::key(source, ""),
                              target == kHost ? "host." : facts::key(target, ""), name));
  };
  Route route;
  auto nodes = fact("route"), links = fact("links"), speeds = fact("mb_per_s");
  for (size_t i = 1; i < nodes.size(); ++i) route.counters.push_back(&journal::counter(nodes[i - 1] + "\t" + nodes[i]));
  for (size_t i = 0; i < links.size(); ++i) route.links.push_back({std::stoi(links[i]), 1e6 / std::stod(speeds[i])});
  for (const auto &name : fact("fault")) {
    route.fault = name == "drop" ? Fault::kDrop : name == "hang" ? Fault::kHang : Fault::kCorrupt;
  }
  return route;
}

const Route &route_of(Path path) {
  static auto &routes = *new std::map<std::pair<int, int>, Route>;
  auto [entry, is_new] = routes.try_emplace({path.source, path.target});
  if (is_new) entry->second = look_up_route(path.source, path.target);
  return entry->second;
}

bool is_staged(Path path) {
  return !path.is_direct && path.source != path.target && path.source != kHost && path.target != kHost;
}

}  // namespace

bool is_timed() {
  static const bool timed = facts::number("timed");
  return timed;
}

Fault fault_on(Path path) { return is_staged(path) ? Fault::kNone : route_of(path).fault; }

void count(Path path, uint64_t bytes) {
  if (is_staged(path)) {
    count({path.source, kHost}, bytes);
    count({kHost, path.target}, bytes);
    return;
  }
  for (uint64_t *counter : route_of(path).counters) *counter += bytes;
}

Picoseconds book(Path path, uint64_t bytes, Picoseconds start) {
  if (!is_timed()) return start;
  if (is_staged(path)) return book({kHost, path.target}, bytes, book({path.source, kHost}, bytes, start));
  world::Locked locked;
  auto &calendars = world::root<world::Map<int, Calendar>>(world::Root::kLinks);
  Picoseconds finish = start;
  for (auto [link, pace] : route_of(path).links) finish = std::max(finish, calendars[link].book(start, bytes * pace));
  return finish + (path.source == path.target ? 0 : kLinkLatency);
}

}  // namespace vgpu::traffic
