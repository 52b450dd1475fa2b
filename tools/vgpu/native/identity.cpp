#include "identity.h"

#include <sys/sysmacros.h>

#include <cstdio>
#include <fstream>

#include "world.h"

namespace vgpu {

Identity Identity::unique() {
  static uint64_t count = 0;
  return {{~uint64_t(world::this_process()), ++count}, 0};  // No device has so high a number.
}

std::optional<Identity> Identity::of_shared_mapping(uint64_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uint64_t begin, end, offset, inode;
    unsigned major, minor;
    char mode[5];
    int fields = std::sscanf(line.c_str(), "%lx-%lx %4s %lx %x:%x %lu", &begin, &end, mode, &offset, &major, &minor, &inode);
    if (fields == 7 && begin <= address && address < end && mode[3] == 's') {
      return Identity{{makedev(major, minor), inode}, offset + address - begin};
    }
  }
  return std::nullopt;
}

}  // namespace vgpu
