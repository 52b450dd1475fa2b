#include "nccl/communicator.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "deadlock.h"
#include "devices.h"
#include "facts.h"
#include "journal.h"
#include "nccl/interface.h"
#include "nccl/ring.h"

namespace vgpu::nccl {

struct Communicator::Pair {
  Channel for_collectives, for_sends;
  Ledger sends, receives;
};

// A pair for each two ranks follows it.
struct alignas(64) Communicator::Shared {
  std::atomic<bool> has_mismatch;
  struct Member {
    std::atomic<uint32_t> process;
    std::atomic<int> size;  // Set last.
    int gpu;
    int p2p_level;
    Interface interface;
    Ledger collectives;
    // A rank is at most one split ahead of another.
    struct Split {
      std::atomic<uint64_t> number;  // Set last.
      int color, key;
      ncclUniqueId id;
    } splits[2];
  } members[kMaxRanks];
};

namespace {

constexpr std::string_view kIdPrefix = "nccl-";
constexpr int kPatiencesForRanks = 60;  // The others may still be starting.

std::string file_named_by(const ncclUniqueId &id) {
  std::string name(id.internal, strnlen(id.internal, sizeof id.internal));
  if (!name.starts_with(kIdPrefix) || name.find_first_not_of("0123456789-", kIdPrefix.size()) != name.npos) {
    throw Error{ncclInvalidArgument, "not an id from ncclGetUniqueId"};
  }
  return facts::folder() + "/" + name;
}

// NCCL's kinds of path, from the nearest. Peers are used up to the one that is the level.
enum Level { kUnset = -1, kLoc, kNvl, kPix, kPxb, kPhb, kSys };

Level read_level() {
  const char *disabled = std::getenv("NCCL_P2P_DISABLE"), *text = std::getenv("NCCL_P2P_LEVEL");
  if (disabled && std::strtol(disabled, nullptr, 0) == 1) return kLoc;
  if (!text) return kUnset;
  constexpr std::pair<const char *, Level> kNames[] = {{"LOC", kLoc}, {"NVL", kNvl}, {"NVB", kNvl}, {"PIX", kPix},
                                                       {"PXB", kPxb}, {"PHB", kPhb}, {"SYS", kSys}};
  for (auto [name, level] : kNames) {
    if (!std::strcmp(text, name)) return level;
  }
  constexpr Level kOldNumbers[] = {kLoc, kPix, kPxb, kPhb, kSys};
  return std::isdigit(*text) ? kOldNumbers[std::min(std::strtol(text, nullptr, 0), 4l)] : kUnset;
}

// NCCL reads its variables once in a process. By default it keeps off a CPU, unless that is an AMD with two GPUs.
Level p2p_level(int ranks) {
  static const Level level = read_level();
  return level != kUnset ? level : ranks <= 2 ? kSys : kPxb;
}

Level level_between(int gpu, int peer) {
  if (gpu == peer) return kLoc;
  if (facts::number(facts::key(gpu, peer, "has_nvlink"))) return kNvl;
  int64_t ancestor = facts::number(facts::key(gpu, peer, "ancestor"));
  return ancestor <= 10 ? kPix : ancestor == 20 ? kPxb : ancestor < 50 ? kPhb : kSys;
}

std::string describe_call(const Signature &call) {
  return concat(name_of(call.kind), "(count ", call.count, ", type ", call.type, ", op ", call.op,
                call.is_collective() ? ", root " : ", peer ", call.peer, ")");
}

}  // namespace

uint64_t Ledger::append(const Entry &entry) {
  uint64_t number = ++count;
  numbers[number % kLength] = 0;
  entries[number % kLength] = entry;
  return numbers[number % kLength] = number;
}

std::optional<Ledger::Entry> Ledger::find(uint64_t number) const {
  if (numbers[number % kLength] != number) return std::nullopt;
  Entry entry = entries[number % kLength];
  return numbers[number % kLength] == number ? std::optional(entry) : std::nullopt;
}

ncclUniqueId Communicator::new_id() {
  static int count = 0;
  interface();
  ncclUniqueId id{};
  // As in NCCL, a random part keeps the jobs of one machine apart.
  concat(kIdPrefix, world::this_process(), "-", ++count, "-", std::random_device()()).copy(id.internal, sizeof id.internal - 1);
  return id;
}

size_t Communicator::file_bytes() const { return sizeof(Shared) + size * size * sizeof(Pair); }

Communicator::Communicator(const ncclUniqueId &id, int size, int rank, int gpu, bool blocks)
    : size(size), rank(rank), gpu(gpu), blocks(blocks), file_(file_named_by(id)) {
  if (size > kMaxRanks || rank < 0 || rank >= size) throw Error{ncclInvalidArgument, concat("rank ", rank, " of ", size)};
  Interface own_interface = interface();
  int file = open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  // Writing the last byte grows the file, and cannot shrink it under a rank that disagrees about the size.
  bool is_sized = file >= 0 && pwrite(file, "", 1, file_bytes()) == 1;
  void *mapped = is_sized ? mmap(nullptr, file_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  if (file >= 0) close(file);
  if (mapped == MAP_FAILED) throw Error{ncclSystemError, "cannot map " + file_};
  shared_ = static_cast<Shared *>(mapped);
  Shared::Member &own = shared_->members[rank];
  if (uint32_t nobody = 0; !own.process.compare_exchange_strong(nobody, world::this_process())) {
    munmap(shared_, file_bytes());
    throw Error{ncclInvalidUsage, concat("rank ", rank, " is taken")};
  }
  own.gpu = gpu, own.interface = own_interface;
}

// In a group, NCCL reads its level only at the end (ncclAsyncLaunch in group.cc, and paths.cc).
void Communicator::arrive() {
  shared_->members[rank].p2p_level = p2p_level(size);
  shared_->members[rank].size = size;
}

Communicator::~Communicator() { munmap(shared_, file_bytes()); }

void Communicator::wait_for(int other, const char *to_do, const std::function<bool()> &is_done) const {
  auto deadline = std::chrono::steady_clock::now() + kPatiencesForRanks * deadlock::patience();
  while (!is_done()) {
    if (is_aborted) throw Error{ncclInternalError, ""};
    if (std::chrono::steady_clock::now() > deadline) {
      throw Error{ncclSystemError, concat("deadlock: rank ", other, " never ", to_do, " the communicator")};
    }
    scheduler::sleep_unlocked(std::chrono::milliseconds(2));
  }
}

std::shared_ptr<Communicator> Communicator::split(int color, int key, bool child_blocks) {
  uint64_t number = ++splits_;
  auto split_of = [&](int member) -> auto & { return shared_->members[member].splits[number % 2]; };
  split_of(rank).color = color, split_of(rank).key = key, split_of(rank).id = new_id();
  split_of(rank).number = number;
  std::vector<int> members;
  for (int other = 0; other < size; ++other) {
    wait_for(other, "splits", [&] { return split_of(other).number == number; });
    if (split_of(other).color == color) members.push_back(other);
  }
  if (color == NCCL_SPLIT_NOCOLOR) return nullptr;
  std::ranges::stable_sort(members, {}, [&](int member) { return split_of(member).key; });
  int child_rank = std::ranges::find(members, rank) - members.begin();
  auto child = std::make_shared<Communicator>(split_of(members[0]).id, members.size(), child_rank, gpu, child_blocks);
  child->connect(*this);
  return child;
}

void Communicator::connect(const Communicator &owner) {
  arrive();
  for (int other = 0; other < size; ++other) {
    owner.wait_for(other, "joins", [&] { return shared_->members[other].size != 0; });
    if (shared_->members[other].size != size) throw Error{ncclInvalidUsage, "the ranks disagree about their number"};
    if (!interface().reaches(shared_->members[other].interface)) {
      throw Error{ncclSystemError, concat("rank ", other, " is in another network, and one of the two listens on loopback")};
    }
  }
  Speeds speeds(size, std::vector<int64_t>(size));
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      auto [source, target, is_direct] = path(from, to);
      if (from != to && source == target) throw Error{ncclInvalidUsage, ""};  // A program may try, and fall back.
      if (is_direct) speeds[from][to] = facts::number(facts::key(source, target, "nominal_mb_per_s"));
    }
  }
  ring = widest_ring(speeds);
  unlink(file_.c_str());
}

Communicator::Pair &Communicator::pair(int from, int to) const {
  return reinterpret_cast<Pair *>(shared_ + 1)[from * size + to];
}

Channel &Communicator::channel(int from, int to, bool for_collectives) const {
  return for_collectives ? pair(from, to).for_collectives : pair(from, to).for_sends;
}

traffic::Path Communicator::path(int from, int to) const {
  const Shared::Member &source = shared_->members[from], &target = shared_->members[to];
  bool is_allowed = level_between(source.gpu, target.gpu) <= std::min(source.p2p_level, target.p2p_level);
  return {source.gpu, target.gpu, is_allowed && devices::can_access_peer(source.gpu, target.gpu)};
}

bool Communicator::has_mismatch() const { return shared_->has_mismatch; }

// Each rank writes before it reads, so of any two at least one sees the other.
void Communicator::declare(const Signature &signature, uint64_t group) {
  Ledger::Entry own{signature, gettid(), group};
  int peer = signature.peer;
  if (signature.kind == Kind::kSend) return compare(own, pair(rank, peer).receives, pair(rank, peer).sends.append(own), peer);
  if (signature.kind == Kind::kReceive) return compare(own, pair(peer, rank).sends, pair(peer, rank).receives.append(own), peer);
  uint64_t number = shared_->members[rank].collectives.append(own);
  for (int other = 0; other < size; ++other) compare(own, shared_->members[other].collectives, number, other);
}

void Communicator::compare(const Ledger::Entry &own, const Ledger &ledger, uint64_t number, int other_rank) {
  auto other = ledger.find(number);
  if (!other) return;
  const Signature &mine = own.signature, &theirs = other->signature;
  bool fits = mine.is_collective() ? mine == theirs : mine.count == theirs.count && mine.type == theirs.type;
  if (!fits && !shared_->has_mismatch.exchange(true)) {
    journal::report(concat("mismatched calls: rank ", rank, " calls ", describe_call(mine), " and rank ", other_rank,
                           " calls ", describe_call(theirs)));
  }
  if (other->thread == own.thread && other->group != own.group) {
    journal::report(concat("deadlock: one thread calls ", name_of(mine.kind), " for several ranks, and not in one group"));
  }
}

}  // namespace vgpu::nccl
