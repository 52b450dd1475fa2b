// Entry points that load modules and launch kernels.
#include <cstring>
#include <exception>
#include <span>

#include "api/call.h"
#include "devices.h"
#include "handles.h"
#include "kernel/grid.h"

using namespace vgpu;

namespace {

constexpr u32 kMaxSharedBytes = 48 << 10, kThreadsPerMultiprocessor = 2048, kBlocksPerMultiprocessor = 32;

struct Function {
  std::shared_ptr<const Module> module;
  const KernelCode *code;
  u64 multiprocessors = facts::number(facts::key(module->gpu, "multiprocessors"));
};

auto &module_handles = *new Handles<CUmodule, Module>("module");
auto &function_handles = *new Handles<CUfunction, Function>("kernel's module");

u64 blocks_per_multiprocessor(u64 threads) {
  return std::min<u64>(kBlocksPerMultiprocessor, kThreadsPerMultiprocessor / std::max<u64>(threads, 1));
}

void check_shape(const KernelCode &code, Dim3 grid, Dim3 block, u64 shared_bytes) {
  bool grid_fits = volume(grid) && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
  bool block_fits = volume(block) && volume(block) <= code.max_threads && block.z <= 64;
  if (!grid_fits || !block_fits) misuse(cudaErrorInvalidValue, concat("bad grid or block size for ", code.name));
  if (shared_bytes > kMaxSharedBytes) misuse(cudaErrorInvalidValue, concat("too much shared memory for ", code.name));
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
    CUfunction &known = module->functions[name];
    if (!known) known = function_handles.add(std::make_shared<Function>(module, &*code));
    output(function) = known;
  });
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  return driver_call(__func__, [&] {
    const KernelCode &code = *function_handles.at(function)->code;
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) output(value) = code.max_threads;
    else if (attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) output(value) = code.static_shared_bytes;
    else misuse(cudaErrorNotSupported, concat("attribute ", attribute, " is not modelled"));
  });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t) {
  return driver_call(__func__, [&] {
    function_handles.at(function);
    output(blocks) = blocks_per_multiprocessor(threads);
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned dynamic_shared_bytes, CUstream stream_handle,
                        void **arguments, void **extra) {
  return driver_call(__func__, [&] {
    const auto &[module, code, multiprocessors] = *function_handles.at(handle);
    StreamPtr stream = streams::resolve(stream_handle);
    if (module->gpu != stream->gpu || module->gpu != devices::current()) {
      misuse(cudaErrorInvalidResourceHandle,
             concat("wrong device: ", code->name, " was loaded on ", devices::name(module->gpu), ", and is launched on ",
                    stream->name, " while ", devices::name(devices::current()), " is current"));
    }
    if (extra) misuse(cudaErrorNotSupported, "arguments in a buffer are not modelled");
    Dim3 grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
    u64 shared_bytes = u64(code->static_shared_bytes) + dynamic_shared_bytes;
    check_shape(*code, grid, block, shared_bytes);
    streams::enqueue(*stream, kernel_work({module, code, grid, block, u32(shared_bytes), pack_parameters(*code, arguments),
                                           multiprocessors * blocks_per_multiprocessor(volume(block))}));
  });
}
