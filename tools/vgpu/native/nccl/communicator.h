// One rank of a communicator, and the file in the session's folder through which all its ranks talk.
//
// Every field of the file has one writer, so a rank that is killed leaves nothing locked.
#pragma once

#include <atomic>
#include <map>
#include <optional>

#include "nccl/call.h"
#include "streams.h"
#include "traffic.h"

namespace vgpu::nccl {

constexpr uint64_t kPieceBytes = 512 << 10;
constexpr int kMaxRanks = 64;

// A rank's latest calls, for the others to compare with theirs.
struct Ledger {
  struct Entry {
    Signature signature;
    int thread;
    uint64_t group;
  };
  static constexpr uint64_t kLength = 1024;

  uint64_t append(const Entry &entry);  // Returns its number.
  std::optional<Entry> find(uint64_t number) const;

  uint64_t count;
  std::atomic<uint64_t> numbers[kLength];
  Entry entries[kLength];
};

// A queue of pieces from one rank to another.
struct Channel {
  struct Piece {
    FixedClock clock;
    alignas(64) char bytes[kPieceBytes];
  };
  static constexpr uint64_t kDepth = 2;

  bool is_empty() const { return sent == received; }
  bool is_full() const { return sent - received == kDepth; }
  Piece &front() { return pieces[received % kDepth]; }
  Piece &back() { return pieces[sent % kDepth]; }

  std::atomic<uint64_t> sent, received;
  Piece pieces[kDepth];
};

class Communicator {
 public:
  Communicator(const ncclUniqueId &id, int size, int rank, int gpu, bool blocks = true);
  ~Communicator();

  static ncclUniqueId new_id();

  // Wait until every rank has been constructed, and choose the ring. Aborting `owner` ends the wait.
  void connect(const Communicator &owner);
  void arrive();  // The first step of that, for a thread that connects several ranks.

  // Wait for every rank's color and key. Gives the connected child, or none for NCCL_SPLIT_NOCOLOR.
  std::shared_ptr<Communicator> split(int color, int key, bool child_blocks);

  // Enter a call in the ledger, and report any rank's matching call that it does not fit.
  void declare(const Signature &signature, uint64_t group);
  bool has_mismatch() const;

  Channel &channel(int from, int to, bool for_collectives) const;
  traffic::Path path(int from, int to) const;

  const int size, rank, gpu;
  const bool blocks;
  std::vector<int> ring;  // Of ranks.
  bool is_aborted = false, is_finalized = false;
  bool is_busy = false;              // A thread is carrying out a group of calls that did not block.
  ncclResult_t state = ncclSuccess;  // How that went.
  std::map<ncclRedOp_t, Scalar> scalars;
  OperationPtr last_operation;

 private:
  struct Pair;
  struct Shared;

  size_t file_bytes() const;
  Pair &pair(int from, int to) const;
  void wait_for(int other, const char *to_do, const std::function<bool()> &is_done) const;
  void compare(const Ledger::Entry &own, const Ledger &ledger, uint64_t number, int other_rank);

  const std::string file_;
  Shared *shared_;
  uint64_t splits_ = 0;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

}  // namespace vgpu::nccl
