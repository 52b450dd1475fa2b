// A resource of the application's that graphs keep alive.
#pragma once

#include <driver_types.h>

#include <thread>

#include "clock.h"

namespace vgpu {

struct UserObject {
  ~UserObject() {
    hosts::learn(launches);  // The call tells the application that they have ended.
    std::thread(destructor, data).detach();
  }

  cudaHostFn_t destructor;
  void *data;
  Clock launches = {};  // Of the graphs that have held it.
};

}  // namespace vgpu
