#include "nccl/ring.h"

#include <algorithm>
#include <limits>

namespace vgpu::nccl {
namespace {

// Branch and bound, with a budget so that a large machine gets a good ring rather than a long wait.
class RingSearch {
 public:
  explicit RingSearch(const Speeds &speeds) : speeds_(speeds) { extend({0, std::numeric_limits<int64_t>::max()}); }
  std::vector<int> best;

 private:
  using Score = std::pair<int, int64_t>;  // Minus the hops through the host, and the bottleneck. Hops only lower it.

  Score after_hop(Score score, int to) const {
    int64_t speed = speeds_[order_.back()][to];
    return speed ? Score{score.first, std::min(score.second, speed)} : Score{score.first - 1, score.second};
  }

  void extend(Score score) {
    if (!best.empty() && (score <= best_score_ || --budget_ < 0)) return;
    if (order_.size() == speeds_.size()) {
      if (best.empty() || after_hop(score, 0) > best_score_) best = order_, best_score_ = after_hop(score, 0);
      return;
    }
    for (int next = 1; next < int(speeds_.size()); ++next) {
      if (std::ranges::count(order_, next)) continue;
      Score longer = after_hop(score, next);
      order_.push_back(next);
      extend(longer);
      order_.pop_back();
    }
  }

  const Speeds &speeds_;
  std::vector<int> order_ = {0};
  Score best_score_;
  int budget_ = 100'000;
};

class Planner {
 public:
  Planner(const Call &call, const std::vector<int> &ring, int rank) : call_(call), ring_(ring), position_(position_of(rank)) {}

  // The moves for elements [first, first + count) of the call's count.
  void add_slice(uint64_t first, uint64_t count) {
    switch (call_.kind) {
      case Kind::kAllReduce: return all_reduce(first, count);
      case Kind::kReduceScatter: return reduce_scatter(first, count);
      case Kind::kAllGather: return all_gather(first, count);
      case Kind::kBroadcast: return broadcast(first, count);
      case Kind::kReduce: return reduce(first, count);
      case Kind::kSend: return moves.push_back({kNobody, call_.peer, input(first), 0, count});
      case Kind::kReceive: return moves.push_back({call_.peer, kNobody, 0, output(first), count});
    }
  }

  std::vector<Move> moves;

 private:
  int position_of(int rank) const { return std::ranges::find(ring_, rank) - ring_.begin(); }
  int behind(int steps) const { return ((position_ - steps) % size_ + size_) % size_; }
  uint64_t input(uint64_t element) const { return call_.input + element * size_of(call_.type); }
  uint64_t output(uint64_t element) const { return call_.output + element * size_of(call_.type); }

  // This rank's part as stop number `stop` on a piece's way through `stops` ranks.
  void add(int stop, int stops, uint64_t input, uint64_t output, uint64_t count) {
    moves.push_back({stop ? ring_[behind(1)] : kNobody, stop < stops - 1 ? ring_[behind(-1)] : kNobody, input, output, count});
  }

  void all_reduce(uint64_t first, uint64_t count) {
    uint64_t chunk = (count + size_ - 1) / size_;
    for (int stop = 0; stop < 2 * size_ - 1; ++stop) {
      uint64_t begin = std::min(count, chunk * behind(stop + 1)), at = first + begin;
      add(stop, 2 * size_ - 1, stop < size_ ? input(at) : 0, stop >= size_ - 1 ? output(at) : 0, std::min(chunk, count - begin));
    }
  }

  void reduce_scatter(uint64_t first, uint64_t count) {
    for (int stop = 0; stop < size_; ++stop) {
      add(stop, size_, input(ring_[behind(stop + 1)] * call_.count + first), stop == size_ - 1 ? output(first) : 0, count);
    }
  }

  void all_gather(uint64_t first, uint64_t count) {
    for (int stop = 0; stop < size_; ++stop) {
      add(stop, size_, stop ? 0 : input(first), output(ring_[behind(stop)] * call_.count + first), count);
    }
  }

  void broadcast(uint64_t first, uint64_t count) {
    int stop = behind(position_of(call_.peer));
    add(stop, size_, stop ? 0 : input(first), stop || call_.input != call_.output ? output(first) : 0, count);
  }

  void reduce(uint64_t first, uint64_t count) {
    int stop = behind(position_of(call_.peer) + 1);
    add(stop, size_, input(first), stop == size_ - 1 ? output(first) : 0, count);
  }

  const Call &call_;
  const std::vector<int> &ring_;
  const int size_ = ring_.size(), position_;
};

}  // namespace

std::vector<int> widest_ring(const Speeds &speeds) { return RingSearch(speeds).best; }

std::vector<Move> moves_for(const Call &call, const std::vector<int> &ring, int rank, uint64_t piece_bytes) {
  Planner planner(call, ring, rank);
  uint64_t slice = piece_bytes / size_of(call.type) * (call.kind == Kind::kAllReduce ? ring.size() : 1);
  for (uint64_t first = 0; first < call.count; first += slice) planner.add_slice(first, std::min(slice, call.count - first));
  return std::move(planner.moves);
}

}  // namespace vgpu::nccl
