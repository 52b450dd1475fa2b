#include "api/call.h"

#include <span>
#include <unordered_map>
#include <utility>

#include "facts.h"
#include "handles.h"
#include "journal.h"
#include "scheduler.h"
#include "user_object.h"

namespace vgpu {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t guarded_call(const char *name, const std::function<void()> &body) {
  if (scheduler::is_forked()) return cudaErrorInitializationError;
  scheduler::Locked locked;
  static auto &counters = *new std::unordered_map<const char *, uint64_t *>;
  uint64_t *&counter = counters[name];
  if (!counter) counter = &journal::counter(name);
  ++*counter;
  try {
    if (is_in_user_destructor) misuse(cudaErrorNotPermitted, "a user object's destructor must not call CUDA");
    body();
    return cudaSuccess;
  } catch (const Failure &failure) {
    if (!failure.problem.empty()) journal::report(concat(name, ": ", failure.problem));
    return failure.code;
  }
}

struct ErrorName {
  int code;
  const char *name;
};
constexpr ErrorName kRuntimeErrors[] = {
#include "runtime_errors.inc"
};
constexpr ErrorName kDriverErrors[] = {
#include "driver_errors.inc"
};

const char *name_in(std::span<const ErrorName> table, int code) {
  auto found = std::ranges::find(table, code, &ErrorName::code);
  return found == table.end() ? nullptr : found->name;
}

}  // namespace

cudaError_t remember_error(cudaError_t code) {
  if (code != cudaSuccess && code != cudaErrorNotReady) last_error = code;
  return code;
}

cudaError_t runtime_call(const char *name, const std::function<void()> &body) {
  return remember_error(guarded_call(name, body));
}

CUresult driver_call(const char *name, const std::function<void()> &body) { return CUresult(guarded_call(name, body)); }

}  // namespace vgpu

using namespace vgpu;

cudaError_t cudaGetLastError() {
  guarded_call(__func__, [] {});
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  guarded_call(__func__, [] {});
  return last_error;
}

const char *cudaGetErrorName(cudaError_t code) {
  const char *name = name_in(kRuntimeErrors, code);
  return name ? name : "unrecognized error code";
}

const char *cudaGetErrorString(cudaError_t code) { return cudaGetErrorName(code); }

// Mistakes go to the journal, so the driver's log stays empty and no callback is ever due.
CUresult cuLogsRegisterCallback(CUlogsCallback, void *, CUlogsCallbackHandle *handle) {
  return driver_call(__func__, [&] {
    if (handle) *handle = reinterpret_cast<CUlogsCallbackHandle>(last_handle += 0x10);
  });
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) {
  return driver_call(__func__, [] {});
}

CUresult cuGetErrorName(CUresult code, const char **name) {
  *name = name_in(kDriverErrors, code);
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **text) { return cuGetErrorName(code, text); }
