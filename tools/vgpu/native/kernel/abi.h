// The contract between the stand-in driver and a module that ptx/ has compiled.
#pragma once

namespace vgpu {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long;

struct Dim3 {
  u32 x, y, z;
};

// Strong accesses are the atomic ones and the volatile scalars. So are pairs of words, whose kinds come last.
enum class Access { kRead, kWrite, kStrongRead, kStrongWrite, kStrongUpdate, kPairRead, kPairWrite };
enum class Space { kGlobal, kShared, kGeneric };
enum class Scope { kBlock, kGpu, kSystem };

struct Ordering {
  Scope scope;
  bool acquires, releases;
};

// A word's new value, given its old one.
struct Update {
  virtual u64 operator()(u64 old) const = 0;
};

// One GPU thread, as its code sees it. A call that finds a mistake does not return.
struct Thread {
  // Check a plain access, and return where the CPU finds its bytes.
  virtual char *locate_global(u64 address, u32 size, Access access) = 0;
  virtual char *locate_shared(u64 offset, u32 size, Access access) = 0;
  virtual char *locate_generic(u64 address, u32 size, Access access) = 0;

  // Make a strong access, and return the old value. A read has no update.
  virtual u64 strong(Space space, u64 address, u32 size, Access access, Ordering ordering, const Update *update) = 0;
  // A relaxed access to two words of 8 bytes. Each word is atomic, but the pair is not, and it orders nothing.
  virtual void load_words(u64 address, u64 (&words)[2]) = 0;
  virtual void store_words(u64 address, u64 low, u64 high) = 0;
  virtual void fence(Ordering ordering) = 0;

  // Wait for the block, and return how many of its threads voted true.
  virtual u32 barrier(bool vote) = 0;
  // Wait for these lanes of the warp, and return the value of each of the 32, or 0 for one that took no part.
  virtual const u32 *exchange(u32 members, u32 value) = 0;
  // The two halves of a dependent launch: wait for the kernel ahead to end, and let the kernel behind start.
  virtual void await_prerequisite() = 0;
  virtual void launch_dependents() = 0;
  virtual void sleep() = 0;
  // Give other threads a turn now and then, in case this one is waiting for them.
  virtual void breathe() = 0;
  virtual u64 nanoseconds() = 0;

  virtual void exit() = 0;
  virtual void trap(const char *reason) = 0;

  Dim3 tid, ntid, ctaid, nctaid;
  u32 index;  // Within the block.
  const char *parameters;
  char *shared;
  u64 globals;  // The device address of the module's variables.
};

struct Parameter {
  u32 offset, size;
};

struct KernelCode {
  const char *name;
  void (*run)(Thread &);
  const Parameter *parameters;
  u32 parameter_count;
  u32 static_shared_bytes;
  u32 max_threads;
  bool may_pause;  // If not, its threads need no stacks of their own.
  u32 registers;   // Of each thread.
};

// What a compiled module exports, as `vgpu_module`.
struct ModuleCode {
  const KernelCode *kernels;
  u32 kernel_count;
  const u8 *globals;
  u64 globals_size;
};

}  // namespace vgpu
