#include "nccl/interface.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/stat.h>

#include <cstdlib>
#include <cstring>
#include <optional>
#include <sstream>

#include "nccl/call.h"

namespace vgpu::nccl {

namespace {

// A list of prefixes. With `=` before it they are whole names, and with `^` before that they are left out.
bool is_selected(std::string_view name, std::string_view list) {
  bool excludes = list.starts_with('^');
  list.remove_prefix(excludes);
  bool is_exact = list.starts_with('='), is_listed = false;
  std::istringstream entries{std::string(list.substr(is_exact))};
  for (std::string entry; std::getline(entries, entry, ',');) {
    is_listed |= !entry.empty() && (is_exact ? name == entry : name.starts_with(entry));
  }
  return is_listed != excludes;
}

std::optional<Interface> first_interface_in(std::string_view list) {
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  ifaddrs *all = nullptr;
  if (getifaddrs(&all)) return std::nullopt;
  std::optional<Interface> found;
  for (ifaddrs *each = all; each && !found; each = each->ifa_next) {
    int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if ((family == AF_INET || family == AF_INET6) && each->ifa_flags & IFF_RUNNING && is_selected(each->ifa_name, list)) {
      found = Interface{network.st_ino, bool(each->ifa_flags & IFF_LOOPBACK)};
    }
  }
  freeifaddrs(all);
  return found;
}

std::optional<Interface> choose_interface() {
  if (const char *asked = std::getenv("NCCL_SOCKET_IFNAME"); asked && std::strlen(asked) > 1) return first_interface_in(asked);
  for (const char *list : {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"}) {
    if (auto found = first_interface_in(list)) return found;
  }
  return std::nullopt;
}

}  // namespace

Interface interface() {
  static const std::optional<Interface> chosen = choose_interface();
  if (!chosen) throw Error{ncclInvalidUsage, ""};  // A program may try, and fall back.
  return *chosen;
}

}  // namespace vgpu::nccl
