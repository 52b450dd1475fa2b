#include "facts.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <unordered_map>

namespace vgpu::facts {
namespace {

using Table = std::unordered_map<std::string, std::vector<std::string>>;

// State is never destroyed, in any of these files: the device thread and the application outlive static destructors.
std::string &attached_folder = *new std::string;

Table read_table() {
  std::ifstream file(folder() + "/facts");
  if (!file) {
    std::fprintf(stderr, "vgpu: no machine in '%s'; has its launcher already ended?\n", folder().c_str());
    std::_Exit(EXIT_FAILURE);
  }
  Table table;
  for (std::string line, name; std::getline(file, line);) {
    std::istringstream cells(line);
    std::getline(cells, name, '\t');
    auto &values = table[name];
    for (std::string value; std::getline(cells, value, '\t');) values.push_back(value);
  }
  return table;
}

const Table &table() {
  static const Table &loaded = *new Table(read_table());
  return loaded;
}

}  // namespace

void attach(const std::string &folder) { attached_folder = folder; }

const std::string &folder() {
  const char *inherited = std::getenv("TOPOCOMM_VGPU_SESSION");
  static const std::string &chosen = *new std::string(inherited ? inherited : attached_folder);
  return chosen;
}

bool has(const std::string &key) { return table().contains(key); }

const std::vector<std::string> &list(const std::string &key) {
  static const auto &none = *new std::vector<std::string>;
  auto found = table().find(key);
  return found == table().end() ? none : found->second;
}

const std::string &text(const std::string &key) { return table().at(key).at(0); }
int64_t number(const std::string &key) { return std::stoll(text(key)); }

std::string key(int gpu, const std::string &name) { return "gpu" + std::to_string(gpu) + "." + name; }
std::string key(int source, int target, const std::string &name) { return key(source, key(target, name)); }

BusId parse_bus_id(const std::string &text) {
  BusId id;
  if (std::sscanf(text.c_str(), "%x:%x:%x", &id.domain, &id.bus, &id.device) == 3) return id;
  id.domain = 0;
  if (std::sscanf(text.c_str(), "%x:%x.", &id.bus, &id.device) == 2) return id;
  return {~0u, ~0u, ~0u};
}

}  // namespace vgpu::facts
