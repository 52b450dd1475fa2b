// A stack on which a GPU thread can be paused. Only the device thread uses fibers.
#pragma once

#include <setjmp.h>

#include <functional>
#include <memory>

namespace vgpu {

class Fiber {
 public:
  struct Recycle {
    void operator()(Fiber *fiber) const;
  };
  using Ptr = std::unique_ptr<Fiber, Recycle>;

  // A fiber that runs the job when first resumed. The job must not throw, and is abandoned if dropped unfinished.
  static Ptr start(std::function<void()> job);

  void resume();   // From outside: run until the job suspends or ends.
  void suspend();  // From inside.

 private:
  Fiber();
  ~Fiber();
  static void run_jobs();

  void *stack_;
  std::function<void()> job_;
  jmp_buf inside_, outside_;
};

}  // namespace vgpu
