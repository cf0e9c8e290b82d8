// The two kinds of kernel that run: XLA's, as PTX, and a few of torch's, by
// name.
#pragma once

#include <string>

#include "tests/doubles/cuda/driver/state.h"
#include "tests/doubles/cuda/ptx/program.h"

struct CUfunc_st {
  std::string name;
  // Null for a kernel that exists only as machine code.
  const cudasim::ptx::Function* ptx = nullptr;
};

namespace cudasim {

// What every kernel reports about itself.
constexpr int kMaxThreadsPerBlock = 1024;
constexpr int kRegistersPerThread = 32;

// Returns work that does what the kernel with this mangled name would do, or
// none if the kernel is unknown. The arguments are read before this returns.
Work BindTorchKernel(const std::string& name, void** arguments);

}  // namespace cudasim
