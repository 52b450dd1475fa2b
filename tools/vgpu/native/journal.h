// This process's problems and counters. They go straight to files, so they survive however the process ends.
#pragma once

#include <cstdint>
#include <string>

namespace vgpu::journal {

// Record a race or a misuse. Repeats of a message are dropped.
void report(std::string problem);

// Record a problem that may turn out to be none. It replaces the last one, and an empty text only withdraws that.
void suspect(const std::string &problem);

// The problems so far, one to a line. They are then forgotten.
std::string take_problems();

// A counter that lives in the file. The name is a function's, or a link's two ends with a tab between them.
uint64_t &counter(const std::string &name);
std::string counters_path();

}  // namespace vgpu::journal
