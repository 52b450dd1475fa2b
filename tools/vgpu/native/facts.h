// The machine, as the flat table of keys and values that facts.py wrote in the session's folder.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

namespace vgpu {

template <class... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

namespace facts {

// Name the session's folder. Without this call it comes from the environment.
void attach(const std::string &folder);
const std::string &folder();

bool has(const std::string &key);
const std::vector<std::string> &list(const std::string &key);  // Empty if the key is absent.
const std::string &text(const std::string &key);
int64_t number(const std::string &key);

// Keys for one GPU and for an ordered pair. Throughout these libraries a "gpu" is an NVML index.
std::string key(int gpu, const std::string &name);
std::string key(int source, int target, const std::string &name);

struct BusId {
  unsigned domain = 0, bus = 0, device = 0;
  bool operator==(const BusId &) const = default;
};
// Accepts domain:bus:device[.function] and bus:device.function. Anything else gives an id that no GPU has.
BusId parse_bus_id(const std::string &text);

}  // namespace facts
}  // namespace vgpu
