// Launches of compiled kernels. nvcc gives each kernel a host function, and
// registers that function's address with the kernel's name as a library loads.
#include "tests/doubles/cuda/driver/kernels.h"

#include <unordered_map>

#include "tests/doubles/cuda/runtime/forward.h"

namespace cudasim {
namespace {

constexpr int kArchitecture = 80;

struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> names;
};

Registry& GetRegistry() {
  static auto* registry = new Registry;
  return *registry;
}

const char* NameOf(const void* host_function) {
  Registry& registry = GetRegistry();
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.names.find(host_function);
  return found == registry.names.end() ? "(unregistered)" : found->second;
}

// What stands between <<< and >>>, on its way from the caller to the host
// function.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  void* stream = nullptr;
};
thread_local std::vector<Configuration> configurations;

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void* host_function, dim3 grid, dim3 block,
                             void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  CUfunc_st function = {NameOf(host_function)};
  return ForwardInContext(__func__, cuLaunchKernel, &function, grid.x, grid.y,
                          grid.z, block.x, block.y, block.z,
                          static_cast<unsigned>(shared_bytes), stream,
                          arguments, nullptr);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config,
                                const void* host_function, void** arguments) {
  return cudaLaunchKernel(host_function, config->gridDim, config->blockDim,
                          arguments, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function,
                                const void* host_function) {
  const Call call(__func__);
  *function = new CUfunc_st{NameOf(host_function)};
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes,
                                  const void* /*host_function*/) {
  const Call call(__func__);
  *attributes = {};
  attributes->maxThreadsPerBlock = kMaxThreadsPerBlock;
  attributes->numRegs = kRegistersPerThread;
  attributes->ptxVersion = kArchitecture;
  attributes->binaryVersion = kArchitecture;
  return cudaSuccess;
}

// The code that nvcc generates calls the functions below. The machine code that
// it registers is never read.

void** __cudaRegisterFatBinary(void* /*image*/) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}

void __cudaUnregisterFatBinary(void** /*handle*/) {}

void __cudaRegisterVar() {}

char __cudaInitModule(void** /*handle*/) { return 1; }

void __cudaRegisterFunction(void** /*handle*/, const char* host_function,
                            char* /*device_function*/, const char* name) {
  Registry& registry = GetRegistry();
  const std::lock_guard lock(registry.mutex);
  registry.names[host_function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     void* stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block,
                                       size_t* shared_bytes, void** stream) {
  const Configuration& configuration = configurations.back();
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  configurations.pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* host_function) {
  *kernel = host_function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block,
                               void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
}  // namespace cudasim
