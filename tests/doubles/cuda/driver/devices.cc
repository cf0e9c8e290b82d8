// Devices, their primary contexts, and each thread's stack of current contexts.
#include <cstdio>
#include <utility>

#include "tests/doubles/cuda/driver/capture.h"
#include "tests/doubles/cuda/driver/streams.h"
#include "tests/doubles/cuda/driver/trace.h"

namespace cudasim {
namespace {

// An A100 with few multiprocessors, so that XLA launches small grids. The
// attributes that are not listed are zero.
constexpr std::pair<CUdevice_attribute, int> kAttributes[] = {
    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
    {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
    {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 166912},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 167936},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
    {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1600000},
    {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1200000},
    {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
    {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 40 << 20},
    {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
    {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
    {CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 1},
    {CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT, 2},
    {CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
};
constexpr int kFirstPciBus = 0xe0;
constexpr int kGreatestStreamPriority = -5;

// Has no destructor, because a thread may call the driver while it exits.
struct ContextStack {
  std::array<CUcontext, 64> contexts;
  size_t size;
};
thread_local ContextStack stack = {};

bool IsDevice(CUdevice device) { return device >= 0 && device < kDeviceCount; }

}  // namespace

CUcontext CurrentContext() {
  return stack.size == 0 ? nullptr : stack.contexts[stack.size - 1];
}

extern "C" {

CUresult cuDeviceGetCount(int* count) {
  const Call call(__func__);
  *count = kDeviceCount;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  const Call call(__func__);
  *device = ordinal;
  return IsDevice(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  const Call call(__func__);
  std::snprintf(name, size, "Simulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  const Call call(__func__);
  std::snprintf(id, size, "0000:%02X:00.0", kFirstPciBus + device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*device*/) {
  const Call call(__func__);
  *bytes = kDeviceBytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute,
                              CUdevice device) {
  const Call call(__func__);
  *value =
      attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? kFirstPciBus + device : 0;
  for (const auto& [known, known_value] : kAttributes) {
    if (known == attribute) *value = known_value;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can_access, CUdevice device,
                               CUdevice peer) {
  const Call call(__func__);
  *can_access = device != peer;
  return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext, unsigned) { return Accept(__func__); }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const Call call(__func__);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  *context = &GetState().contexts[device];
  (*context)->active = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return Accept(__func__); }

CUresult cuDevicePrimaryCtxSetFlags(CUdevice, unsigned) {
  return Accept(__func__);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags,
                                    int* active) {
  const Call call(__func__);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  *flags = 0;
  *active = GetState().contexts[device].active;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const Call call(__func__);
  *context = CurrentContext();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const Call call(__func__);
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (stack.size == stack.contexts.size()) return CUDA_ERROR_OUT_OF_MEMORY;
  if (IsTracing()) Note("dev" + std::to_string(context->device));
  stack.contexts[stack.size++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  const Call call(__func__);
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = CurrentContext();
  --stack.size;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  const Call call(__func__);
  if (stack.size > 0) --stack.size;
  return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  const Call call(__func__);
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  *device = CurrentContext()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  const Call call(__func__);
  if (least) *least = 0;
  if (greatest) *greatest = kGreatestStreamPriority;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  const Call call(__func__);
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  const int device = CurrentContext()->device;
  Note("dev" + std::to_string(device));
  Lock lock(GetState().mutex);
  if (CUresult error = CheckDeviceSynchronize(device)) return error;
  Drain(lock, device);
  return GetState().fault;
}

}  // extern "C"
}  // namespace cudasim
