// A resource of the application's that graphs keep alive.
#pragma once

#include <driver_types.h>

#include <thread>

#include "clock.h"

namespace vgpu {

inline thread_local bool is_in_user_destructor = false;

struct UserObject {
  ~UserObject() {
    hosts::learn(launches);  // The call tells the application that they have ended.
    std::thread([function = destructor, argument = data] {
      is_in_user_destructor = true;
      function(argument);
    }).detach();
  }

  cudaHostFn_t destructor;
  void *data;
  Clock launches = {};  // Of the graphs that have held it.
};

}  // namespace vgpu
