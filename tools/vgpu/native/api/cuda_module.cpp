// Entry points that load modules and launch kernels.
#include <cstring>
#include <exception>
#include <random>
#include <span>

#include "api/call.h"
#include "deadlock.h"
#include "devices.h"
#include "handles.h"
#include "kernel/grid.h"

using namespace vgpu;

namespace {

struct Function {
  std::shared_ptr<const Module> module;
  const KernelCode *code;
};

auto &module_handles = *new Handles<CUmodule, Module>("module");
auto &function_handles = *new Handles<CUfunction, Function>("kernel's module");

int attribute_of(const Function &function, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return residency::max_threads(*function.code);
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return function.code->static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return kMaxSharedBytes - function.code->static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return function.code->registers;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return facts::number(facts::key(function.module->gpu, "cuda_capability"));
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: return CU_SHAREDMEM_CARVEOUT_DEFAULT;
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_CACHE_MODE_CA: return 0;
    default: misuse(cudaErrorNotSupported, concat("attribute ", attribute, " is not modelled"));
  }
}

// The Programming Guide's "Lazy Loading" warns that a load may synchronise the context. It promises no order.
void wait_to_load(int gpu, const std::string &what) {
  deadlock::Obstacle obstacle(concat("loading ", what, " waits for the work of ", devices::name(gpu)));
  scheduler::wait_without_order(streams::end_of_device(gpu));
}

bool loads_lazily() {
  static const char *setting = std::getenv("CUDA_MODULE_LOADING");
  static const bool is_lazy = !setting || setting != std::string("EAGER");
  return is_lazy;
}

// As if the system had taken the thread off its core, so that the launches of different threads change places.
void jitter() {
  static const int64_t longest = facts::number("jitter_us");
  if (!longest) return;
  // Not the schedule's generator, which is the same in every process.
  static std::random_device random;
  auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(random() % longest);
  while (std::chrono::steady_clock::now() < end) scheduler::sleep_unlocked(std::chrono::microseconds(200));
}

int occupancy(CUfunction function, int threads, size_t dynamic_shared_bytes) {
  const KernelCode &code = *function_handles.at(function)->code;
  if (threads <= 0) misuse(cudaErrorInvalidValue, "a block needs a thread");
  if (u32(threads) > code.max_threads) return 0;
  return residency::blocks_per_multiprocessor({code, u64(threads), code.static_shared_bytes + dynamic_shared_bytes});
}

void check_shape(const KernelCode &code, Dim3 grid, Dim3 block, u64 shared_bytes) {
  bool grid_fits = volume(grid) && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
  bool block_fits = volume(block) && volume(block) <= code.max_threads && block.z <= 64;
  if (!grid_fits || !block_fits) misuse(cudaErrorInvalidValue, concat("bad grid or block size for ", code.name));
  if (shared_bytes > kMaxSharedBytes) misuse(cudaErrorInvalidValue, concat("too much shared memory for ", code.name));
  if (volume(block) > residency::max_threads(code)) {
    misuse(cudaErrorLaunchOutOfResources,
           concat("too many registers: ", code.name, " has ", volume(block), " threads of ", code.registers, " each"));
  }
}

// The parameters that come already packed, in cuLaunchKernel's list of options.
std::vector<char> parameters_in(void **extra, const KernelCode &code) {
  const char *buffer = nullptr;
  size_t size = 0, needed = 0;
  for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<const char *>(extra[1]);
    else if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<const size_t *>(extra[1]);
    else misuse(cudaErrorInvalidValue, "an unknown option");
  }
  for (auto [offset, bytes] : std::span(code.parameters, code.parameter_count)) needed = offset + bytes;
  if (needed && (!buffer || size < needed)) misuse(cudaErrorInvalidValue, concat("too few arguments for ", code.name));
  return {buffer, buffer + needed};
}

std::vector<char> pack_parameters(const KernelCode &code, void **arguments) {
  if (code.parameter_count && !arguments) misuse(cudaErrorInvalidValue, concat("no arguments for ", code.name));
  std::vector<char> packed;
  for (auto [offset, size] : std::span(code.parameters, code.parameter_count)) {
    packed.resize(offset + size);
    std::memcpy(&packed[offset], *arguments++, size);
  }
  return packed;
}

LaunchAttributes attributes_in(const CUlaunchConfig &config, int gpu) {
  if (config.numAttrs && !config.attrs) misuse(cudaErrorInvalidValue, "a null pointer for the attributes");
  LaunchAttributes found;
  for (const CUlaunchAttribute &attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN) {
      unsigned domain = attribute.value.memSyncDomain;
      if (domain > CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE) misuse(cudaErrorInvalidValue, "an unknown memory-sync domain");
      found.is_remote = domain == CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      found.is_dependent = attribute.value.programmaticStreamSerializationAllowed;
    } else if (attribute.id != CU_LAUNCH_ATTRIBUTE_IGNORE) {
      misuse(cudaErrorNotSupported, concat("launch attribute ", attribute.id, " is not modelled"));
    }
  }
  if (found.is_dependent && facts::number(facts::key(gpu, "cuda_capability")) < 90) {
    misuse(cudaErrorNotSupported, "a dependent launch needs compute capability 9.0");
  }
  return found;
}

bool launches_block() {
  static const char *setting = std::getenv("CUDA_LAUNCH_BLOCKING");
  static const bool blocks = setting && std::atoi(setting);
  return blocks;
}

void launch_kernel(const CUlaunchConfig &config, CUfunction handle, void **arguments, void **extra) {
  jitter();
  const auto &[module, code] = *function_handles.at(handle);
  StreamPtr stream = streams::resolve(config.hStream);
  if (module->gpu != stream->gpu || module->gpu != devices::current()) {
    misuse(cudaErrorInvalidResourceHandle,
           concat("wrong device: ", code->name, " was loaded on ", devices::name(module->gpu), ", and is launched on ",
                  stream->name, " while ", devices::name(devices::current()), " is current"));
  }
  if (extra && arguments) misuse(cudaErrorInvalidValue, "the arguments are given in two ways");
  Dim3 grid{config.gridDimX, config.gridDimY, config.gridDimZ}, block{config.blockDimX, config.blockDimY, config.blockDimZ};
  u64 shared_bytes = u64(code->static_shared_bytes) + config.sharedMemBytes;
  check_shape(*code, grid, block, shared_bytes);
  LaunchAttributes attributes = attributes_in(config, module->gpu);
  largest_grid = std::max(largest_grid, volume(grid));
  ++launch_counts[{code, attributes}];
  static const bool executes = facts::number("execute");
  if (executes) {
    auto parameters = extra ? parameters_in(extra, *code) : pack_parameters(*code, arguments);
    Work work = kernel_work({module, code, grid, block, u32(shared_bytes), std::move(parameters), attributes});
    OperationPtr operation = streams::enqueue(*stream, std::move(work));
    if (operation && launches_block()) {
      deadlock::Obstacle obstacle("CUDA_LAUNCH_BLOCKING makes the launch of " + *operation->label + " wait for it");
      scheduler::wait(operation);
    }
  } else if (stream->captured.capture) {
    streams::enqueue(*stream, {concat("kernel ", code->name), nullptr, Work::kKernel, attributes.is_dependent});
  }
}

}  // namespace

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  const ModuleCode *code = nullptr;
  std::exception_ptr failure;
  try {
    code = &Module::compile(static_cast<const char *>(image));
  } catch (const Failure &) {
    failure = std::current_exception();
  }
  return driver_call(__func__, [&] {
    if (failure) std::rethrow_exception(failure);
    wait_to_load(devices::current(), "a module");
    output(module) = module_handles.add(std::make_shared<Module>(*code, devices::current()));
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return driver_call(__func__, [&] {
    for (const auto &[name, function] : module_handles.at(module)->functions) function_handles.remove(function);
    module_handles.remove(module);
  });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
  return driver_call(__func__, [&] {
    auto module = module_handles.at(handle);
    std::span kernels(module->code.kernels, module->code.kernel_count);
    auto code = std::ranges::find(kernels, std::string_view(name), &KernelCode::name);
    if (code == kernels.end()) refuse(cudaErrorSymbolNotFound);
    if (loads_lazily() && !module->functions.contains(name)) wait_to_load(module->gpu, concat("kernel ", name));
    CUfunction &known = module->functions[name];
    if (!known) known = function_handles.add(std::make_shared<Function>(module, &*code));
    output(function) = known;
  });
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  return driver_call(__func__, [&] { output(value) = attribute_of(*function_handles.at(function), attribute); });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared) {
  return driver_call(__func__, [&] { output(blocks) = occupancy(function, threads, shared); });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function, int threads,
                                                              size_t shared, unsigned) {
  return driver_call(__func__, [&] { output(blocks) = occupancy(function, threads, shared); });
}

CUresult cuOccupancyMaxPotentialBlockSize(int *blocks, int *threads, CUfunction handle, CUoccupancyB2DSize shared_for,
                                          size_t shared, int thread_limit) {
  return driver_call(__func__, [&] {
    const Function &function = *function_handles.at(handle);
    int most = std::min<int>(function.code->max_threads, thread_limit > 0 ? thread_limit : INT32_MAX), best = 0;
    output(blocks) = output(threads) = 0;
    for (int size = most; size > 0; size = (size - 1) / 32 * 32) {
      int resident = occupancy(handle, size, shared_for ? shared_for(size) : shared);
      if (resident * size <= best) continue;
      best = resident * size, *threads = size;
      *blocks = resident * facts::number(facts::key(function.module->gpu, "multiprocessors"));
    }
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned dynamic_shared_bytes, CUstream stream,
                        void **arguments, void **extra) {
  CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, dynamic_shared_bytes, stream, nullptr, 0};
  return driver_call(__func__, [&] { launch_kernel(config, handle, arguments, extra); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **arguments, void **extra) {
  return driver_call(__func__, [&] {
    if (!config) misuse(cudaErrorInvalidValue, "a null pointer for the configuration");
    launch_kernel(*config, handle, arguments, extra);
  });
}
