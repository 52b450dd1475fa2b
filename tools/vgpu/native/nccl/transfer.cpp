#include "nccl/transfer.h"

#include <cstring>

#include "allocations.h"
#include "facts.h"
#include "journal.h"
#include "nccl/reduction.h"
#include "nccl/ring.h"

namespace vgpu::nccl {
namespace {

struct FreedBuffer {};

// Moves that happen in order: those of the collectives, the sends to one rank, or the receives from one.
struct Strand {
  std::vector<std::pair<Call, Move>> moves;
  size_t next = 0;
  Picoseconds time = 0;
};

class Transfer {
 public:
  Transfer(CommunicatorPtr communicator, const std::vector<Call> &calls) : communicator_(std::move(communicator)) {
    for (const Call &call : calls) {
      Strand &strand = strands_[call.is_collective() ? std::pair(Kind::kAllReduce, 0) : std::pair(call.kind, call.peer)];
      for (const Move &move : moves_for(call, communicator_->ring, communicator_->rank, kPieceBytes)) {
        strand.moves.emplace_back(call, move);
      }
    }
  }

  Progress operator()(const OperationPtr &operation) {
    if (communicator_->is_aborted || communicator_->has_mismatch()) return Progress::kDone;
    operation->spin = {.has_way_out = true};  // Any thread may abort the communicator.
    try {
      return advance(*operation);
    } catch (const FreedBuffer &) {
      journal::report(*operation->label + ": use after free of a buffer");
      return Progress::kDone;
    }
  }

 private:
  Progress advance(Operation &operation) {
    static const Picoseconds latency = std::stod(facts::text("nccl.latency_us")) * traffic::kMicrosecond;
    bool has_moved = false, is_done = true;
    for (auto &[key, strand] : strands_) {
      if (!strand.next) strand.time = operation.clock.time + latency;
      if (strand.next < strand.moves.size() && try_move(strand, operation)) ++strand.next, has_moved = true;
      is_done &= strand.next == strand.moves.size();
      end_time_ = std::max(end_time_, strand.time);
    }
    if (is_done) operation.clock.time = std::max(operation.clock.time, end_time_);
    return is_done ? Progress::kDone : has_moved ? Progress::kWorking : Progress::kSpinning;
  }

  bool try_move(Strand &strand, Operation &operation) {
    const auto &[call, move] = strand.moves[strand.next];
    int rank = communicator_->rank;
    Channel *inbox = move.from == kNobody ? nullptr : &communicator_->channel(move.from, rank, call.is_collective());
    Channel *outbox = move.to == kNobody ? nullptr : &communicator_->channel(rank, move.to, call.is_collective());
    if (outbox && traffic::fault_on(communicator_->path(rank, move.to)) == traffic::Fault::kHang) {
      operation.spin.is_faulted = true;
      return false;
    }
    if ((inbox && inbox->is_empty()) || (outbox && outbox->is_full())) return false;

    if (inbox) {
      operation.clock.join_order(inbox->front().clock);
      strand.time = std::max(strand.time, inbox->front().clock.time);
    }
    static char scratch[kPieceBytes];
    char *piece = outbox ? outbox->back().bytes : scratch;
    uint64_t bytes = move.count * size_of(call.type);
    if (bytes) compute(call, move, inbox ? inbox->front().bytes : nullptr, piece, operation);
    if (inbox) ++inbox->received;
    if (outbox) send(*outbox, communicator_->path(rank, move.to), bytes, strand.time, operation);
    if (!inbox && !outbox) strand.time = traffic::book(communicator_->path(rank, rank), bytes, strand.time);
    return true;
  }

  void compute(const Call &call, const Move &move, const char *received, char *piece, Operation &operation) const {
    uint64_t bytes = move.count * size_of(call.type);
    auto buffer = [&](uint64_t address, uint64_t length, AccessKind kind) {
      AllocationPtr allocation = allocations::find(address);
      if (!allocation || !allocation->holds(address, length)) throw FreedBuffer{};
      allocation->check(address, length, kind, operation);
      return allocation->bytes(address, length);
    };
    Reduction reduction{call.type, call.op, communicator_->size, move.output != 0, {}};
    if (call.scalar) {
      auto [type, bits, address] = *call.scalar;
      if (address) std::memcpy(&bits, buffer(address, size_of(type), kPlainRead), size_of(type));
      reduction.factor = bits;
    }
    if (move.input) reduction.apply(piece, buffer(move.input, bytes, kPlainRead), received, move.count);
    else std::memcpy(piece, received, bytes);
    if (move.output) std::memcpy(buffer(move.output, bytes, kPlainWrite), piece, bytes);
  }

  void send(Channel &outbox, traffic::Path path, uint64_t bytes, Picoseconds start, Operation &operation) {
    static const double slowdown = std::stod(facts::text("nccl.slowdown"));
    Channel::Piece &piece = outbox.back();
    if (traffic::fault_on(path) == traffic::Fault::kDrop) std::memset(piece.bytes, 0, bytes);
    if (traffic::fault_on(path) == traffic::Fault::kCorrupt && bytes) traffic::corrupt(piece.bytes, bytes);
    traffic::count(path, bytes);
    piece.clock.join_order(operation.clock);
    piece.clock.time = traffic::book(path, bytes * slowdown, start);
    end_time_ = std::max(end_time_, piece.clock.time);
    ++outbox.sent;
    operation.tick();
  }

  CommunicatorPtr communicator_;
  std::map<std::pair<Kind, int>, Strand> strands_;
  Picoseconds end_time_ = 0;
};

}  // namespace

Work transfer_work(const CommunicatorPtr &communicator, const std::vector<Call> &calls) {
  const char *others = calls.size() > 1 ? " and its group" : "";
  return {concat(name_of(calls[0].kind), others, " of rank ", communicator->rank), Transfer(communicator, calls)};
}

}  // namespace vgpu::nccl
