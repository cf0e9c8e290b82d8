// Runs a kernel, one thread at a time. Every access is checked for bounds and
// alignment.
#pragma once

#include <array>

#include "tests/doubles/cuda/driver/state.h"
#include "tests/doubles/cuda/ptx/program.h"

namespace cudasim::ptx {

struct Grid {
  std::array<unsigned, 3> blocks;
  std::array<unsigned, 3> threads;  // In each block.
};

// Returns the work of one launch. The arguments are copied; `function` must
// outlive the work.
Work Bind(const Function& function, const Grid& grid, void** arguments);

}  // namespace cudasim::ptx
