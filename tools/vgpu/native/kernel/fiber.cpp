#include "kernel/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <vector>

namespace vgpu {
namespace {

constexpr size_t kStackSize = 256 << 10;
auto &idle_fibers = *new std::vector<Fiber *>;
Fiber *new_fiber;  // makecontext cannot portably pass a pointer.

}  // namespace

// ucontext only gets onto the new stack. Switching uses _longjmp, which makes no system call.
Fiber::Fiber() : stack_(mmap(nullptr, kStackSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack_;
  // Stacks that all began at the same offset in a page would compete for the same few cache lines.
  static size_t count = 0;
  context.uc_stack.ss_size = kStackSize - ++count % 47 * 64;
  makecontext(&context, run_jobs, 0);
  new_fiber = this;
  if (!_setjmp(outside_)) setcontext(&context);
}

Fiber::~Fiber() { munmap(stack_, kStackSize); }

void Fiber::run_jobs() {
  for (Fiber *self = new_fiber;; self->job_ = nullptr) {
    self->suspend();
    self->job_();
  }
}

Fiber::Ptr Fiber::start(std::function<void()> job) {
  if (idle_fibers.empty()) idle_fibers.push_back(new Fiber);
  Ptr fiber(idle_fibers.back());
  idle_fibers.pop_back();
  fiber->job_ = std::move(job);
  return fiber;
}

void Fiber::Recycle::operator()(Fiber *fiber) const {
  if (fiber->job_) delete fiber;
  else idle_fibers.push_back(fiber);
}

void Fiber::resume() {
  if (!_setjmp(outside_)) _longjmp(inside_, 1);
}

void Fiber::suspend() {
  if (!_setjmp(inside_)) _longjmp(outside_, 1);
}

}  // namespace vgpu
