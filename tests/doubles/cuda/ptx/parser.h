// Reads PTX text.
#pragma once

#include "tests/doubles/cuda/ptx/program.h"

namespace cudasim::ptx {

// Parses a module, and allocates its variables on the current device. An image
// of machine code gives an empty module.
Module Load(const char* image);

}  // namespace cudasim::ptx
