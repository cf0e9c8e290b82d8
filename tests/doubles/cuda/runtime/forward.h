// The runtime is a thin layer on the driver: their handles and error numbers
// are the same, and the current device is that of the current context.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "tests/doubles/cuda/driver/trace.h"

namespace cudasim {

// Returns the driver's result as the runtime's, and keeps it for
// cudaGetLastError.
cudaError_t Report(CUresult result);

// Makes device 0 current on a thread that has no context.
void EnsureContext();

// The body of the entry point `name`, which only calls the driver's `function`.
template <class Function, class... Arguments>
cudaError_t Forward(const char* name, Function function,
                    Arguments... arguments) {
  const Call call(name);
  return Report(function(arguments...));
}

// The same, for an entry point that starts the runtime on its thread.
template <class Function, class... Arguments>
cudaError_t ForwardInContext(const char* name, Function function,
                             Arguments... arguments) {
  const Call call(name);
  EnsureContext();
  return Report(function(arguments...));
}

}  // namespace cudasim
