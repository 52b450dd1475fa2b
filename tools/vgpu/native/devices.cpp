#include "devices.h"

#include <algorithm>
#include <optional>
#include <set>

#include "facts.h"
#include "failure.h"

namespace vgpu::devices {
namespace {

thread_local int current_ordinal = 0;
auto &peer_mappings = *new std::set<std::pair<int, int>>;

std::optional<int> match_entry(const std::string &entry, const std::vector<int> &all) {
  if (entry.starts_with("GPU-") || entry.starts_with("MIG-")) {
    std::vector<int> matches;
    for (int gpu : all) {
      for (const auto &uuid : facts::list(facts::key(gpu, entry[0] == 'G' ? "uuid" : "mig_uuid"))) {
        // Older drivers name an instance MIG-<GPU's UUID>/<GPU instance>/<compute instance>.
        bool by_position = uuid[0] == 'M' && entry == "MIG-" + facts::text(facts::key(gpu, "uuid")) + "/0/0";
        if (uuid.starts_with(entry) || by_position) matches.push_back(gpu);
      }
    }
    return matches.size() == 1 ? std::optional(matches[0]) : std::nullopt;
  }
  char *end;
  size_t index = std::strtoul(entry.c_str(), &end, 10);
  return end != entry.c_str() && !*end && index < all.size() ? std::optional(all[index]) : std::nullopt;
}

std::vector<int> enumerate() {
  std::vector<int> all, chosen;
  for (const auto &index : facts::list("cuda_order")) all.push_back(std::stoi(index));
  if (const char *order = std::getenv("CUDA_DEVICE_ORDER"); order && order == std::string("PCI_BUS_ID")) {
    std::ranges::sort(all, {}, [](int gpu) { return facts::text(facts::key(gpu, "bus_id")); });
  }
  const char *setting = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!setting) return all;
  std::istringstream entries(setting);
  for (std::string entry; std::getline(entries, entry, ',');) {
    auto gpu = match_entry(entry, all);
    if (!gpu || std::ranges::count(chosen, *gpu)) break;
    chosen.push_back(*gpu);
  }
  return chosen;
}

bool has_room_for_peer(int gpu) {
  int peers = 0;
  for (int other = 0, count = facts::number("gpus"); other < count; ++other) peers += connected(gpu, other);
  return peers < facts::number(facts::key(gpu, "max_peers"));
}

}  // namespace

const std::vector<int> &visible() {
  static const auto &gpus = *new std::vector<int>(enumerate());
  return gpus;
}

int gpu_of(int ordinal) {
  if (visible().empty()) refuse(cudaErrorNoDevice);
  if (ordinal < 0 || size_t(ordinal) >= visible().size()) refuse(cudaErrorInvalidDevice);
  return visible()[ordinal];
}

int ordinal_of(int gpu) {
  auto found = std::ranges::find(visible(), gpu);
  return found == visible().end() ? -1 : found - visible().begin();
}

std::string name(int gpu) { return gpu == kHost ? "the host" : "gpu" + std::to_string(gpu); }

int current() { return gpu_of(current_ordinal); }

void select(int ordinal) {
  gpu_of(ordinal);
  current_ordinal = ordinal;
}

bool can_access_peer(int gpu, int peer) { return facts::has(facts::key(gpu, peer, "nominal_mb_per_s")); }
bool has_peer_access(int gpu, int peer) { return peer_mappings.contains({gpu, peer}); }

void enable_peer_access(int gpu, int peer) {
  if (has_peer_access(gpu, peer)) refuse(cudaErrorPeerAccessAlreadyEnabled);
  if (!can_access_peer(gpu, peer)) refuse(cudaErrorInvalidDevice);
  if (!connected(gpu, peer) && !(has_room_for_peer(gpu) && has_room_for_peer(peer))) refuse(cudaErrorTooManyPeers);
  peer_mappings.insert({gpu, peer});
}

void disable_peer_access(int gpu, int peer) {
  if (!peer_mappings.erase({gpu, peer})) refuse(cudaErrorPeerAccessNotEnabled);
}

bool connected(int gpu, int peer) { return has_peer_access(gpu, peer) || has_peer_access(peer, gpu); }

}  // namespace vgpu::devices
