// Modules and launches. The stand-in for ptxas leaves PTX as it is, so an image
// is text.
#include <utility>

#include "tests/doubles/cuda/driver/kernels.h"
#include "tests/doubles/cuda/driver/streams.h"
#include "tests/doubles/cuda/driver/trace.h"
#include "tests/doubles/cuda/ptx/machine.h"
#include "tests/doubles/cuda/ptx/parser.h"

struct CUmod_st {
  cudasim::ptx::Module program;
};

namespace cudasim {
namespace {

// Enough of a mangled name to recognize a kernel in a trace.
constexpr size_t kTracedNameLength = 70;

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const Call call(__func__);
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  *module = new CUmod_st{ptx::Load(static_cast<const char*>(image))};
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image,
                            unsigned /*option_count*/,
                            CUjit_option* /*options*/, void** /*values*/) {
  const Call call(__func__);
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  const Call call(__func__);
  return cuModuleLoadData(module, image);
}

// A module is kept, because queued launches point into it.
CUresult cuModuleUnload(CUmodule) { return Accept(__func__); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module,
                             const char* name) {
  const Call call(__func__);
  const auto& functions = module->program.functions;
  const auto found = functions.find(name);
  *function =
      new CUfunc_st{name, found == functions.end() ? nullptr : &found->second};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module,
                           const char* name) {
  const Call call(__func__);
  const auto found = module->program.symbols.find(name);
  if (found == module->program.symbols.end()) return CUDA_ERROR_NOT_FOUND;
  if (address) *address = found->second.address;
  if (size) *size = found->second.size;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute,
                            CUfunction /*function*/) {
  const Call call(__func__);
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
    *value = kMaxThreadsPerBlock;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = kRegistersPerThread;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) {
  return Accept(__func__);
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) {
  return Accept(__func__);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                        unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned /*shared_bytes*/,
                        CUstream stream, void** arguments, void** /*extra*/) {
  const Call call(__func__);
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  Note(function->name.substr(0, kTracedNameLength));
  {
    const Lock lock(GetState().mutex);
    if (GetState().streams.count(stream) > 0 &&
        stream->device != CurrentContext()->device) {
      return CUDA_ERROR_INVALID_HANDLE;
    }
  }
  const ptx::Grid grid = {{grid_x, grid_y, grid_z},
                          {block_x, block_y, block_z}};
  Work work = function->ptx ? ptx::Bind(*function->ptx, grid, arguments)
                            : BindTorchKernel(function->name, arguments);
  if (!work) {
    WarnOnce("kernel not simulated: " + function->name);
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
  }
  return Enqueue(stream, std::move(work));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function,
                          void** arguments, void** extra) {
  const Call call(__func__);
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY,
                        config->gridDimZ, config->blockDimX, config->blockDimY,
                        config->blockDimZ, config->sharedMemBytes,
                        config->hStream, arguments, extra);
}

}  // extern "C"
}  // namespace cudasim
