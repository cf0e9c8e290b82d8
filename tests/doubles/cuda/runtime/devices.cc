// The runtime's errors, versions and devices.
#include <utility>

#include "tests/doubles/cuda/driver/state.h"
#include "tests/doubles/cuda/runtime/forward.h"

namespace cudasim {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

CUresult MakeCurrent(int device) {
  CUcontext context = nullptr;
  if (CUresult error = cuDevicePrimaryCtxRetain(&context, device)) return error;
  return cuCtxSetCurrent(context);
}

}  // namespace

cudaError_t Report(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

void EnsureContext() {
  if (!CurrentContext()) MakeCurrent(0);
}

extern "C" {

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  const char* name = nullptr;
  cuGetErrorName(static_cast<CUresult>(error), &name);
  return name;
}

const char* cudaGetErrorString(cudaError_t error) {
  return cudaGetErrorName(error);
}

cudaError_t cudaDriverGetVersion(int* version) {
  return Forward(__func__, cuDriverGetVersion, version);
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return Forward(__func__, cuDriverGetVersion, version);
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned version,
    unsigned long long flags, cudaDriverEntryPointQueryResult* status) {
  return Forward(__func__, cuGetProcAddress, name, function,
                 static_cast<int>(version), flags,
                 reinterpret_cast<CUdriverProcAddressQueryResult*>(status));
}

cudaError_t cudaGetDeviceCount(int* count) {
  return Forward(__func__, cuDeviceGetCount, count);
}

cudaError_t cudaSetDevice(int device) {
  return Forward(__func__, MakeCurrent, device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute,
                                   int device) {
  return Forward(__func__, cuDeviceGetAttribute, value,
                 static_cast<CUdevice_attribute>(attribute), device);
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  return Forward(__func__, cuDeviceCanAccessPeer, can_access, device, peer);
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return ForwardInContext(__func__, cuCtxEnablePeerAccess,
                          &GetState().contexts.at(peer), flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return ForwardInContext(__func__, cuCtxGetStreamPriorityRange, least,
                          greatest);
}

cudaError_t cudaDeviceSynchronize() {
  return ForwardInContext(__func__, cuCtxSynchronize);
}

cudaError_t cudaGetDevice(int* device) {
  const Call call(__func__);
  *device = CurrentContext() ? CurrentContext()->device : 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const Call call(__func__);
  const auto get = [device](int attribute) {
    int value = 0;
    cuDeviceGetAttribute(&value, static_cast<CUdevice_attribute>(attribute),
                         device);
    return value;
  };
  *properties = {};
  cuDeviceGetName(properties->name, sizeof properties->name, device);
  cuDeviceTotalMem(&properties->totalGlobalMem, device);
  properties->major = get(cudaDevAttrComputeCapabilityMajor);
  properties->minor = get(cudaDevAttrComputeCapabilityMinor);
  properties->warpSize = get(cudaDevAttrWarpSize);
  properties->maxThreadsPerBlock = get(cudaDevAttrMaxThreadsPerBlock);
  properties->multiProcessorCount = get(cudaDevAttrMultiProcessorCount);
  properties->maxThreadsPerMultiProcessor =
      get(cudaDevAttrMaxThreadsPerMultiProcessor);
  properties->regsPerBlock = get(cudaDevAttrMaxRegistersPerBlock);
  properties->sharedMemPerBlock = get(cudaDevAttrMaxSharedMemoryPerBlock);
  properties->unifiedAddressing = get(cudaDevAttrUnifiedAddressing);
  properties->regsPerMultiprocessor =
      get(cudaDevAttrMaxRegistersPerMultiprocessor);
  properties->pciBusID = get(cudaDevAttrPciBusId);
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxThreadsDim[axis] = get(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = get(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

}  // extern "C"
}  // namespace cudasim
