#include "journal.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "facts.h"

namespace vgpu::journal {
namespace {

struct Slot {  // journal.py reads this layout.
  char name[120];
  uint64_t value;
};
constexpr size_t kSlots = 8192;       // Every directed link of 64 GPUs, and every function.
constexpr size_t kMaxProblems = 200;  // One mistake in a loop must not fill the disk.

void require(bool succeeded) {
  if (succeeded) return;
  std::perror("vgpu: cannot write the journal");
  std::_Exit(EXIT_FAILURE);
}

struct Files {
  Files() {
    int counters = mkostemps(counters_path.data(), sizeof ".counters" - 1, O_CLOEXEC);
    require(counters >= 0 && ftruncate(counters, kSlots * sizeof(Slot)) == 0);
    slots = static_cast<Slot *>(mmap(nullptr, kSlots * sizeof(Slot), PROT_READ | PROT_WRITE, MAP_SHARED, counters, 0));
    close(counters);
    problems_file = open((counters_path + ".problems").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    require(slots != MAP_FAILED && problems_file >= 0);
  }

  std::string counters_path = facts::folder() + "/XXXXXX.counters";
  Slot *slots;
  size_t slots_used = 0;
  int problems_file;
  std::vector<std::string> problems;
  std::string suspicion;
};

std::mutex journal_mutex;
Files *open_files;

Files &files() {
  if (!open_files) open_files = new Files;
  return *open_files;
}

void set_suspicion(const std::string &line) {
  if (std::exchange(files().suspicion, line) != line) std::ofstream(files().counters_path + ".suspected.problems") << line;
}

// A forked child keeps a journal of its own.
const int journal_fork_handler = pthread_atfork([] { journal_mutex.lock(); }, [] { journal_mutex.unlock(); }, [] {
  open_files = nullptr;
  journal_mutex.unlock();
});

}  // namespace

void report(std::string problem) {
  std::lock_guard held(journal_mutex);
  auto &problems = files().problems;
  std::ranges::replace(problem, '\n', ' ');
  problem += '\n';
  if (problems.size() == kMaxProblems || std::ranges::count(problems, problem)) return;
  require(write(files().problems_file, problem.data(), problem.size()) > 0);
  problems.push_back(problem);
}

void suspect(const std::string &problem) {
  std::lock_guard held(journal_mutex);
  set_suspicion(problem.empty() ? "" : problem + '\n');
}

std::string take_problems() {
  std::lock_guard held(journal_mutex);
  std::string lines;
  for (const auto &problem : std::exchange(files().problems, {})) lines += problem;
  lines += files().suspicion;
  set_suspicion("");
  require(ftruncate(files().problems_file, 0) == 0);
  return lines;
}

uint64_t &counter(const std::string &name) {
  std::lock_guard held(journal_mutex);
  for (Slot &slot : std::span(files().slots, files().slots_used)) {
    if (name == slot.name) return slot.value;
  }
  require(files().slots_used < kSlots);
  Slot &slot = files().slots[files().slots_used++];
  name.copy(slot.name, sizeof slot.name - 1);
  return slot.value;
}

std::string counters_path() {
  std::lock_guard held(journal_mutex);
  return files().counters_path;
}

}  // namespace vgpu::journal
