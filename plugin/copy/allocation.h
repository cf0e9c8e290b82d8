#ifndef PLUGIN_COPY_ALLOCATION_H_
#define PLUGIN_COPY_ALLOCATION_H_

#include <cstdint>

#include "plugin/dlpack/tensor.h"

namespace xla_bridge {

// Throws std::bad_alloc if `nbytes` exceed the machine's memory and swap. A
// kernel that overcommits would grant them, and kill the process later.
void CheckAllocatable(int64_t nbytes);

// An uninitialized row-major host tensor, aligned for every framework. Throws
// std::bad_alloc.
Tensor Allocate(DType dtype, const Dims& shape);

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_ALLOCATION_H_
