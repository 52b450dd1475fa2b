#include "kernel/module.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "facts.h"
#include "failure.h"

namespace vgpu {
namespace {

std::string fnv1a_128(std::string_view text) {
  using u128 = unsigned __int128;
  u128 hash = u128(0x6c62272e07bb0142) << 64 | 0x62b821756295c58d;
  for (unsigned char byte : text) hash = (hash ^ byte) * (u128(1) << 88 | 0x13b);
  return concat(std::hex, u64(hash >> 64), "-", u64(hash));
}

// Returns the compiler's complaints.
std::string run_compiler(const char *ptx, const std::string &library) {
  std::string input = concat(facts::folder(), "/", gettid(), ".ptx"), log = input + ".log";
  std::ofstream(input) << ptx;
  std::vector<std::string> command = facts::list("kernel_compiler");
  command.insert(command.end(), {input, library});
  std::vector<char *> arguments;
  for (auto &word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_addchdir_np(&actions, facts::text("kernel_compiler_folder").c_str());
  pid_t child;
  int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) return concat("cannot run ", command[0], ": ", std::strerror(error));
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {}
  return concat(std::ifstream(log).rdbuf());
}

}  // namespace

const ModuleCode &Module::compile(const char *image) {
  if (!std::strstr(image, ".version")) misuse(cudaErrorInvalidKernelImage, "only PTX can be loaded, not machine code");
  std::string library = concat(facts::text("kernel_cache"), "/", fnv1a_128(image), ".so");
  if (access(library.c_str(), R_OK)) {
    std::string complaints = run_compiler(image, library);
    if (access(library.c_str(), R_OK)) misuse(cudaErrorInvalidPtx, complaints);
  }
  void *loaded = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!loaded) misuse(cudaErrorInvalidPtx, dlerror());
  return *static_cast<const ModuleCode *>(dlsym(loaded, "vgpu_module"));
}

Module::Module(const ModuleCode &code, int gpu) : code(code), gpu(gpu) {
  if (!code.globals_size) return;
  globals = allocations::on_device(gpu, code.globals_size, Origin::kModule);
  std::memcpy(globals->bytes(globals->address, globals->size), code.globals, globals->size);
}

Module::~Module() {
  if (globals) allocations::forget(globals);
}

}  // namespace vgpu
