// NCCL's entry points.
#include <cstring>

#include "allocations.h"
#include "api/call.h"
#include "devices.h"
#include "handles.h"
#include "nccl/group.h"

using namespace vgpu;

namespace {

using nccl::Kind;

constexpr int kFirstCapabilityWithFloat8 = 90;

auto &communicator_handles = *new Handles<ncclComm_t, nccl::Communicator>("communicator");
auto &registrations = *new Handles<void *, ncclComm_t>("registration");
auto &last_nccl_problem = *new std::string;

ncclResult_t nccl_call(const char *name, const std::function<void()> &body) {
  ncclResult_t code = ncclSuccess;
  CUresult cuda_code = driver_call(name, [&] {
    try {
      if (!facts::number("nccl")) throw nccl::Error{ncclSystemError, ""};
      body();
    } catch (const nccl::Error &error) {
      code = error.code;
      if (code != ncclInProgress) last_nccl_problem = error.problem;
      misuse(cudaErrorUnknown, error.problem);
    }
  });
  if (cuda_code == CUDA_SUCCESS) return ncclSuccess;
  bool is_bad_argument = cuda_code == CUDA_ERROR_INVALID_VALUE || cuda_code == CUDA_ERROR_INVALID_HANDLE;
  if (code == ncclSuccess) code = is_bad_argument ? ncclInvalidArgument : ncclUnhandledCudaError;
  nccl::group::spoil(code);
  return code;
}

void expect(bool condition, const char *problem) {
  if (!condition) throw nccl::Error{ncclInvalidArgument, problem};
}

bool blocks_with(const ncclConfig_t *config, bool otherwise) {
  if (!config) return otherwise;
  expect(config->magic == 0xcafebeef, "the configuration is not from NCCL_CONFIG_INITIALIZER");
  return config->blocking;
}

void create_communicator(ncclComm_t *handle, const ncclUniqueId &id, int size, int rank, bool blocks) {
  ncclComm_t &result = output(handle);
  auto communicator = std::make_shared<nccl::Communicator>(id, size, rank, devices::current(), blocks);
  result = communicator_handles.add(communicator);
  nccl::group::add_job(communicator, [communicator] { communicator->connect(*communicator); });
}

ncclResult_t state_of(const nccl::Communicator &communicator) {
  if (communicator.state != ncclSuccess) return communicator.state;
  if (communicator.is_busy || communicator.ring.empty()) return ncclInProgress;
  return communicator.has_mismatch() ? ncclInvalidUsage : ncclSuccess;
}

nccl::CommunicatorPtr ready(ncclComm_t handle) {
  nccl::CommunicatorPtr communicator = communicator_handles.at(handle);
  expect(state_of(*communicator) != ncclInProgress, "the communicator is not ready");
  if (communicator->state != ncclSuccess) throw nccl::Error{communicator->state, ""};
  return communicator;
}

void check_buffer(uint64_t address, uint64_t bytes, int gpu) {
  if (!bytes) return;
  AllocationPtr allocation = allocations::find(address);
  if (!allocation || !allocation->holds(address, bytes)) {
    throw nccl::Error{ncclInvalidArgument, allocations::explain_bad_access(address, bytes)};
  }
  expect(allocation->gpu == gpu || allocation->gpu == devices::kHost, "wrong device: a buffer is on another GPU");
}

void check_buffers(const nccl::Call &call, const nccl::Communicator &communicator) {
  uint64_t bytes = call.count * nccl::size_of(call.type);
  bool is_root = call.peer == communicator.rank;
  bool has_input = call.kind != Kind::kReceive && (call.kind != Kind::kBroadcast || is_root);
  bool has_output = call.kind != Kind::kSend && (call.kind != Kind::kReduce || is_root);
  if (has_input) check_buffer(call.input, bytes * (call.kind == Kind::kReduceScatter ? communicator.size : 1), communicator.gpu);
  if (has_output) check_buffer(call.output, bytes * (call.kind == Kind::kAllGather ? communicator.size : 1), communicator.gpu);
}

ncclResult_t issue_call(nccl::Signature signature, const void *input, void *output, ncclComm_t handle, cudaStream_t stream) {
  return nccl_call(nccl::name_of(signature.kind), [&] {
    nccl::CommunicatorPtr communicator = ready(handle);
    nccl::Call call{signature, uint64_t(input), uint64_t(output)};
    if (auto found = communicator->scalars.find(call.op); found != communicator->scalars.end()) {
      expect(found->second.type == call.type, "the operation was made for another type");
      call.op = ncclSum, call.scalar = found->second;
    }
    expect(unsigned(call.type) < ncclNumTypes && unsigned(call.op) < ncclNumOps, "an unknown type or operation");
    expect(call.peer >= 0 && call.peer < communicator->size, "the root or the peer is not a rank");
    expect(call.count < 1ul << 48, "the count is absurd");
    bool reduces = call.kind == Kind::kAllReduce || call.kind == Kind::kReduce || call.kind == Kind::kReduceScatter;
    expect(!reduces || call.type < ncclFloat8e4m3 ||
               facts::number(facts::key(communicator->gpu, "capability")) >= kFirstCapabilityWithFloat8,
           "reducing 8-bit floats needs sm_90");
    check_buffers(call, *communicator);
    // NCCL makes the communicator's device current, so a default stream is that device's.
    StreamPtr resolved = streams::resolve(stream, communicator->gpu);
    expect(resolved->gpu == communicator->gpu, "wrong device: the stream is on another GPU");
    nccl::group::add(communicator, call, resolved);
  });
}

void wait_for_calls(const nccl::Communicator &communicator) {
  if (OperationPtr last = communicator.last_operation) scheduler::wait_unless_stalled(last);
}

}  // namespace

const char *ncclGetErrorString(ncclResult_t code) {
  constexpr const char *kTexts[] = {"no error",         "unhandled cuda error", "unhandled system error", "internal error",
                                    "invalid argument", "invalid usage",        "remote error",           "operation in progress"};
  return unsigned(code) < std::size(kTexts) ? kTexts[code] : "unknown result code";
}

const char *ncclGetLastError(ncclComm_t) {
  thread_local std::string text;
  driver_call(__func__, [&] { text = last_nccl_problem; });
  return text.c_str();
}

ncclResult_t ncclGetVersion(int *version) {
  return nccl_call(__func__, [&] { output(version) = NCCL_VERSION_CODE; });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  return nccl_call(__func__, [&] { output(id) = nccl::Communicator::new_id(); });
}

ncclResult_t ncclCommInitRank(ncclComm_t *handle, int size, ncclUniqueId id, int rank) {
  return nccl_call(__func__, [&] { create_communicator(handle, id, size, rank, true); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  return nccl_call(__func__, [&] { create_communicator(handle, id, size, rank, blocks_with(config, true)); });
}

// As in NCCL, it succeeds at once if the parent does not block. The child is null until the parent is ready again.
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t *child, ncclConfig_t *config) {
  ncclResult_t code = nccl_call(__func__, [&] {
    nccl::CommunicatorPtr parent = ready(handle);
    output(child) = nullptr;
    nccl::group::add_job(parent, [=, blocks = blocks_with(config, parent->blocks)] {
      if (nccl::CommunicatorPtr made = parent->split(color, key, blocks)) *child = communicator_handles.add(made);
    });
  });
  return code == ncclInProgress ? ncclSuccess : code;
}

ncclResult_t ncclCommInitAll(ncclComm_t *handles, int size, const int *ordinals) {
  return nccl_call(__func__, [&] {
    expect(handles && size >= 0, "no place for the communicators");
    ncclUniqueId id = nccl::Communicator::new_id();
    std::vector<nccl::CommunicatorPtr> ranks;
    for (int rank = 0; rank < size; ++rank) {
      ranks.push_back(std::make_shared<nccl::Communicator>(id, size, rank, devices::gpu_of(ordinals ? ordinals[rank] : rank)));
    }
    for (const auto &communicator : ranks) communicator->arrive();
    for (const auto &communicator : ranks) communicator->connect(*communicator);
    for (const auto &communicator : ranks) *handles++ = communicator_handles.add(communicator);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    if (!handle) return;
    nccl::CommunicatorPtr communicator = ready(handle);
    expect(!std::exchange(communicator->is_finalized, true), "the communicator was finalized before");
    nccl::group::add_job(communicator, [communicator] { wait_for_calls(*communicator); });
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    if (!handle) return;
    wait_for_calls(*ready(handle));
    communicator_handles.remove(handle);
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    if (!handle) return;
    nccl::CommunicatorPtr communicator = communicator_handles.at(handle);
    communicator->is_aborted = true;
    while (communicator->is_busy) scheduler::sleep_unlocked(std::chrono::milliseconds(1));
    communicator_handles.remove(handle);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *error) {
  return nccl_call(__func__, [&] { output(error) = state_of(*communicator_handles.at(handle)); });
}

ncclResult_t ncclCommCount(const ncclComm_t handle, int *size) {
  return nccl_call(__func__, [&] { output(size) = ready(handle)->size; });
}

ncclResult_t ncclCommUserRank(const ncclComm_t handle, int *rank) {
  return nccl_call(__func__, [&] { output(rank) = ready(handle)->rank; });
}

ncclResult_t ncclCommCuDevice(const ncclComm_t handle, int *ordinal) {
  return nccl_call(__func__, [&] { output(ordinal) = devices::ordinal_of(ready(handle)->gpu); });
}

ncclResult_t ncclMemAlloc(void **pointer, size_t bytes) {
  return cudaMalloc(pointer, bytes) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void *pointer) { return cudaFree(pointer) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError; }

// Registering changes only NCCL's speed, so it is checked and has no effect.
ncclResult_t ncclCommRegister(const ncclComm_t handle, void *buffer, size_t bytes, void **registration) {
  return nccl_call(__func__, [&] {
    check_buffer(uint64_t(buffer), bytes, ready(handle)->gpu);
    output(registration) = registrations.add(std::make_shared<ncclComm_t>(handle));
  });
}

ncclResult_t ncclCommDeregister(const ncclComm_t handle, void *registration) {
  return nccl_call(__func__, [&] {
    if (!registration) return;
    expect(*registrations.at(registration) == handle, "the buffer was registered with another communicator");
    registrations.remove(registration);
  });
}

// As in NCCL without symmetric memory, the window is an ordinary registration.
ncclResult_t ncclCommWindowRegister(ncclComm_t handle, void *buffer, size_t bytes, ncclWindow_t *window, int) {
  return ncclCommRegister(handle, buffer, bytes, reinterpret_cast<void **>(window));
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t handle, ncclWindow_t window) { return ncclCommDeregister(handle, window); }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type, ncclScalarResidence_t residence,
                                      ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    static int last_op = ncclNumOps;
    expect(scalar && unsigned(type) < ncclNumTypes, "no scalar, or an unknown type");
    nccl::Scalar made{type, 0, residence == ncclScalarDevice ? uint64_t(scalar) : 0};
    if (made.address) check_buffer(made.address, nccl::size_of(type), ready(handle)->gpu);
    else std::memcpy(&made.bits, scalar, nccl::size_of(type));
    ready(handle)->scalars[output(op) = ncclRedOp_t(++last_op)] = made;
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    expect(communicator_handles.at(handle)->scalars.erase(op), "the operation is not one of this communicator's own");
  });
}

ncclResult_t ncclGroupStart() { return nccl_call(__func__, nccl::group::start); }
ncclResult_t ncclGroupEnd() { return nccl_call(__func__, nccl::group::end); }

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t handle, cudaStream_t stream) {
  return issue_call({Kind::kAllReduce, count, type, op}, input, output, handle, stream);
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t handle, cudaStream_t stream) {
  return issue_call({Kind::kReduce, count, type, op, root}, input, output, handle, stream);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t handle, cudaStream_t stream) {
  return issue_call({Kind::kReduceScatter, count, type, op}, input, output, handle, stream);
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return issue_call({Kind::kBroadcast, count, type, ncclSum, root}, input, output, handle, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t handle, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, handle, stream);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t handle,
                           cudaStream_t stream) {
  return issue_call({Kind::kAllGather, count, type}, input, output, handle, stream);
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer, ncclComm_t handle, cudaStream_t stream) {
  return issue_call({Kind::kSend, count, type, ncclSum, peer}, input, nullptr, handle, stream);
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t handle, cudaStream_t stream) {
  return issue_call({Kind::kReceive, count, type, ncclSum, peer}, nullptr, output, handle, stream);
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t handle,
                          cudaStream_t stream) {
  size_t bytes = 0;
  int size = 0;
  ncclResult_t code = nccl_call(__func__, [&] {
    expect(unsigned(type) < ncclNumTypes, "an unknown type");
    bytes = count * nccl::size_of(type), size = communicator_handles.at(handle)->size;
  });
  if (code != ncclSuccess) return code;
  ncclGroupStart();  // Its end returns any error of the calls between.
  for (int peer = 0; peer < size; ++peer) {
    ncclSend(static_cast<const char *>(input) + peer * bytes, count, type, peer, handle, stream);
    ncclRecv(static_cast<char *>(output) + peer * bytes, count, type, peer, handle, stream);
  }
  return ncclGroupEnd();
}
#endif
