// Memory that all the session's processes share. It has the same address in each, so it can hold plain containers.
//
// A process may be killed halfway through changing them. Whoever takes the lock next then empties the heap. That
// forgets the past accesses along with what ordered them, so it can hide a race but never invent one.
#pragma once

#include <cstdint>
#include <map>
#include <new>
#include <vector>

namespace vgpu::world {

// Guards the heap. A thread may take it again while it holds it.
struct Locked {
  Locked();
  ~Locked();
};

// Changes whenever the heap is emptied, which voids every pointer into it. Never 0.
uint64_t epoch();

void *allocate(size_t bytes);
void deallocate(void *block, size_t bytes);

template <class T>
struct Allocator {
  using value_type = T;
  Allocator() = default;
  template <class Other> Allocator(const Allocator<Other> &) {}
  T *allocate(size_t count) { return static_cast<T *>(world::allocate(count * sizeof(T))); }
  void deallocate(T *block, size_t count) { world::deallocate(block, count * sizeof(T)); }
  bool operator==(const Allocator &) const = default;
};

template <class T> using Vector = std::vector<T, Allocator<T>>;
template <class Key, class Value> using Map = std::map<Key, Value, std::less<>, Allocator<std::pair<const Key, Value>>>;

// The objects through which everything on the heap is reached. Each is made on first use.
enum class Root { kRecords, kLabels, kLinks, kReleasedToHost, kCount };
void *&root_pointer(Root name);

template <class T>
T &root(Root name) {
  void *&pointer = root_pointer(name);
  if (!pointer) pointer = new (allocate(sizeof(T))) T;
  return *static_cast<T *>(pointer);
}

// Objects outside the heap. They start as zeros, and must be valid after every single store.
enum class Fixture { kTimelines, kHostClock, kFlagChanges, kActivity, kUtilization, kCount };
constexpr size_t kFixtureBytes = 1 << 20;
void *fixture_pointer(Fixture name);

template <class T>
T &fixture(Fixture name) {
  static_assert(sizeof(T) <= kFixtureBytes);
  return *static_cast<T *>(fixture_pointer(name));
}

// Processes are numbered from 1 as they first come here.
uint32_t this_process();
uint32_t process_count();
bool is_alive(uint32_t process);

}  // namespace vgpu::world
