// NVML's entry points. Each looks its answer up in the facts; one that is absent is "not supported".
#include <nvml.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>

#include "facts.h"
#include "utilization.h"

using namespace vgpu;

namespace {

constexpr uintptr_t kFirstDeviceHandle = 0x4e560000;
constexpr int kCudaDriverVersion = 13000;
constexpr const char *kDriverVersion = "580.65.06";
std::atomic<int> initialisations = 0;

void insist(bool condition, nvmlReturn_t otherwise = NVML_ERROR_INVALID_ARGUMENT) {
  if (!condition) throw otherwise;
}

nvmlReturn_t nvml_call(std::string name, const std::function<void()> &body) {
  name = name.starts_with("nvmlInit") ? "nvmlInit" : name.substr(0, name.find("_v"));
  if (name != "nvmlInit" && !initialisations) return NVML_ERROR_UNINITIALIZED;
  if (facts::has("error." + name)) return nvmlReturn_t(facts::number("error." + name));
  try {
    body();
    return NVML_SUCCESS;
  } catch (nvmlReturn_t code) {
    return code;
  }
}

template <class T>
void give(T *result, auto value) {
  insist(result);
  *result = T(value);
}

void give_text(char *buffer, unsigned length, const std::string &text) {
  insist(buffer);
  insist(text.size() < length, NVML_ERROR_INSUFFICIENT_SIZE);
  std::strcpy(buffer, text.c_str());
}

int index_of(nvmlDevice_t device) {
  uintptr_t index = reinterpret_cast<uintptr_t>(device) - kFirstDeviceHandle;
  insist(index < uintptr_t(facts::number("gpus")));
  return index;
}

nvmlDevice_t handle_of(unsigned index) {
  insist(index < facts::number("gpus"));
  auto error = nvmlReturn_t(facts::number(facts::key(index, "handle_error")));
  insist(error == NVML_SUCCESS, error);
  return reinterpret_cast<nvmlDevice_t>(kFirstDeviceHandle + index);
}

nvmlDevice_t handle_where(const char *fact, const std::function<bool(const std::string &)> &matches) {
  for (int index = 0; index < facts::number("gpus"); ++index) {
    if (matches(facts::text(facts::key(index, fact)))) return handle_of(index);
  }
  throw NVML_ERROR_NOT_FOUND;
}

const std::string &text_of(nvmlDevice_t device, const std::string &fact) {
  std::string key = facts::key(index_of(device), fact);
  insist(facts::has(key), NVML_ERROR_NOT_SUPPORTED);
  return facts::text(key);
}

int64_t number_of(nvmlDevice_t device, const std::string &fact) { return std::stoll(text_of(device, fact)); }

std::string port_fact(nvmlDevice_t device, unsigned port, const char *name) {
  insist(port < number_of(device, "ports"));
  return concat("port", port, ".", name);
}

void give_pci_info(nvmlPciInfo_t *pci, const std::string &bus_id) {
  auto [domain, bus, device] = facts::parse_bus_id(bus_id);
  give(pci, nvmlPciInfo_t{});
  pci->domain = domain, pci->bus = bus, pci->device = device;
  pci->pciDeviceId = 0x10DE;  // NVIDIA's vendor id, and no model's.
  std::snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, domain, bus, device);
  std::snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, NVML_DEVICE_PCI_BUS_ID_LEGACY_FMT, domain & 0xffff, bus, device);
}

void give_bit_set(unsigned long *words, unsigned count, nvmlDevice_t device, const char *fact) {
  insist(words && count);
  std::fill_n(words, count, 0);
  for (const auto &member : facts::list(facts::key(index_of(device), fact))) {
    if (unsigned bit = std::stoul(member); bit / 64 < count) words[bit / 64] |= 1ul << bit % 64;
  }
}

void give_field(int gpu, nvmlFieldValue_t &field) {
  std::string key = facts::key(gpu, concat("field", field.fieldId));
  bool is_scoped = facts::has(key + ".0");
  if (!facts::has(key)) key = concat(key, ".", field.scopeId);
  field.timestamp = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  field.latencyUsec = 0;
  field.valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
  field.value.ullVal = 0;
  field.nvmlReturn = facts::has(key) ? NVML_SUCCESS : is_scoped ? NVML_ERROR_INVALID_ARGUMENT : NVML_ERROR_NOT_SUPPORTED;
  if (facts::has(key)) field.value.uiVal = facts::number(key);
}

}  // namespace

const char *nvmlErrorString(nvmlReturn_t code) {
  static constexpr std::pair<int, const char *> kNames[] = {
#include "nvml_errors.inc"
  };
  auto found = std::ranges::find(kNames, int(code), &std::pair<int, const char *>::first);
  return found == std::end(kNames) ? "Unknown Error" : found->second;
}

nvmlReturn_t nvmlInit_v2() {
  return nvml_call(__func__, [] { ++initialisations; });
}

// The header turns the old name into the new, but PyTorch asks the library for the old one.
#undef nvmlInit
extern "C" nvmlReturn_t nvmlInit() { return nvmlInit_v2(); }

nvmlReturn_t nvmlInitWithFlags(unsigned) { return nvmlInit_v2(); }

nvmlReturn_t nvmlShutdown() {
  return nvml_call(__func__, [] { --initialisations; });
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
  return nvml_call(__func__, [&] { give_text(version, length, kDriverVersion); });
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *version, unsigned length) {
  return nvml_call(__func__, [&] { give_text(version, length, concat(NVML_API_VERSION, ".", kDriverVersion)); });
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
  return nvml_call(__func__, [&] { give(version, kCudaDriverVersion); });
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
  return nvml_call(__func__, [&] { give(count, facts::number("gpus")); });
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
  return nvml_call(__func__, [&] { give(device, handle_of(index)); });
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  return nvml_call(__func__, [&] {
    insist(uuid);
    give(device, handle_where("uuid", [&](auto &known) { return known == uuid; }));
  });
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *device) {
  return nvml_call(__func__, [&] {
    insist(bus_id);
    auto wanted = facts::parse_bus_id(bus_id);
    give(device, handle_where("bus_id", [&](auto &known) { return facts::parse_bus_id(known) == wanted; }));
  });
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
  return nvml_call(__func__, [&] { give(index, index_of(device)); });
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
  return nvml_call(__func__, [&] { give_text(name, length, text_of(device, "name")); });
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
  return nvml_call(__func__, [&] { give_text(uuid, length, text_of(device, "uuid")); });
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
  return nvml_call(__func__, [&] { give_pci_info(pci, text_of(device, "bus_id")); });
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
  return nvml_call(__func__, [&] {
    give(major, number_of(device, "capability") / 10);
    give(minor, number_of(device, "capability") % 10);
  });
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
  return nvml_call(__func__, [&] {
    give(memory, nvmlMemory_t{});
    memory->total = memory->free = number_of(device, "memory");
  });
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
  return nvml_call(__func__, [&] {
    insist(memory);
    insist(memory->version == nvmlMemory_v2, NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
    memory->total = memory->free = number_of(device, "memory");
    memory->reserved = memory->used = 0;
  });
}

// PyTorch asks when it runs out of memory, and does without the answer, as it must on some real systems.
#undef nvmlDeviceGetComputeRunningProcesses
extern "C" nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t, unsigned *, nvmlProcessInfo_v1_t *) {
  return NVML_ERROR_NOT_SUPPORTED;
}

// Any work counts as full use for one sample period.
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
  return nvml_call(__func__, [&] {
    bool is_idle = utilization::since(index_of(device), utilization::now() - utilization::kPeriodMicroseconds).empty();
    give(rates, nvmlUtilization_t{is_idle ? 0u : 100u, 0});
  });
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples, unsigned *count,
                                             unsigned long long since) {
  return nvml_call(__func__, [&] {
    constexpr unsigned kBufferedSamples = 256;
    insist(count);
    if (!samples) *count = kBufferedSamples;
    insist(samples, NVML_ERROR_INSUFFICIENT_SIZE);
    auto found = utilization::since(index_of(device), since);
    insist(!found.empty(), NVML_ERROR_NOT_FOUND);
    *count = std::min<size_t>(*count, found.size());
    for (unsigned i = 0; i < *count; ++i) samples[i] = {unsigned(found[i].pid), found[i].microseconds, 100, 0, 0, 0};
  });
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
  return nvml_call(__func__, [&] {
    give(current, number_of(device, "mig"));
    give(pending, *current);
  });
}

nvmlReturn_t nvmlDeviceGetMaxPcieLinkGeneration(nvmlDevice_t device, unsigned *generation) {
  return nvml_call(__func__, [&] { give(generation, number_of(device, "max_generation")); });
}

nvmlReturn_t nvmlDeviceGetGpuMaxPcieLinkGeneration(nvmlDevice_t device, unsigned *generation) {
  return nvml_call(__func__, [&] { give(generation, number_of(device, "card_generation")); });
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t device, unsigned *generation) {
  return nvml_call(__func__, [&] { give(generation, number_of(device, "current_generation")); });
}

nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned *width) {
  return nvml_call(__func__, [&] { give(width, number_of(device, "max_width")); });
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned *width) {
  return nvml_call(__func__, [&] { give(width, number_of(device, "current_width")); });
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned port, nvmlEnableState_t *active) {
  return nvml_call(__func__, [&] { give(active, number_of(device, port_fact(device, port, "active"))); });
}

nvmlReturn_t nvmlDeviceGetNvLinkVersion(nvmlDevice_t device, unsigned port, unsigned *version) {
  return nvml_call(__func__, [&] { give(version, number_of(device, port_fact(device, port, "version"))); });
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned port, nvmlIntNvLinkDeviceType_t *type) {
  return nvml_call(__func__, [&] { give(type, number_of(device, port_fact(device, port, "remote_type"))); });
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned port, nvmlPciInfo_t *pci) {
  return nvml_call(__func__, [&] { give_pci_info(pci, text_of(device, port_fact(device, port, "remote_bus_id"))); });
}

nvmlReturn_t nvmlDeviceGetNvLinkCapability(nvmlDevice_t device, unsigned port, nvmlNvLinkCapability_t capability,
                                           unsigned *present) {
  return nvml_call(__func__, [&] {
    insist(unsigned(capability) < NVML_NVLINK_CAP_COUNT);
    bool active = number_of(device, port_fact(device, port, "active"));
    give(present, capability == NVML_NVLINK_CAP_VALID || (active && capability != NVML_NVLINK_CAP_SLI_BRIDGE));
  });
}

nvmlReturn_t nvmlDeviceGetC2cModeInfoV(nvmlDevice_t device, nvmlC2cModeInfo_v1_t *mode) {
  return nvml_call(__func__, [&] {
    give(mode, nvmlC2cModeInfo_v1_t{number_of(device, concat("field", NVML_FI_DEV_C2C_LINK_COUNT)) > 0});
  });
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
  return nvml_call(__func__, [&] {
    insist(fields);
    for (int i = 0; i < count; ++i) give_field(index_of(device), fields[i]);
  });
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t device, nvmlDevice_t peer, nvmlGpuP2PCapsIndex_t capability,
                                    nvmlGpuP2PStatus_t *status) {
  return nvml_call(__func__, [&] {
    insist(unsigned(capability) < NVML_P2P_CAPS_INDEX_UNKNOWN);
    std::string fact = facts::key(index_of(peer), concat("p2p", capability));
    give(status, device == peer ? int64_t(NVML_P2P_STATUS_OK) : number_of(device, fact));
  });
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t device, nvmlDevice_t peer, nvmlGpuTopologyLevel_t *level) {
  return nvml_call(__func__, [&] {
    std::string fact = facts::key(index_of(peer), "ancestor");
    give(level, device == peer ? int64_t(NVML_TOPOLOGY_INTERNAL) : number_of(device, fact));
  });
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned count, unsigned long *cpus) {
  return nvml_call(__func__, [&] { give_bit_set(cpus, count, device, "cpus"); });
}

nvmlReturn_t nvmlDeviceGetCpuAffinityWithinScope(nvmlDevice_t device, unsigned count, unsigned long *cpus,
                                                 nvmlAffinityScope_t) {
  return nvml_call(__func__, [&] { give_bit_set(cpus, count, device, "cpus"); });
}

nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, unsigned count, unsigned long *nodes, nvmlAffinityScope_t) {
  return nvml_call(__func__, [&] { give_bit_set(nodes, count, device, "numa_node"); });
}

nvmlReturn_t nvmlDeviceGetNumaNodeId(nvmlDevice_t device, unsigned *node) {
  return nvml_call(__func__, [&] { give(node, number_of(device, "own_numa_node")); });
}
