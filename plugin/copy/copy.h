// Copies and scans of host tensors with any strides and any alignment.

#ifndef PLUGIN_COPY_COPY_H_
#define PLUGIN_COPY_COPY_H_

#include "plugin/dlpack/planner.h"
#include "plugin/dlpack/tensor_info.h"

namespace xla_bridge {

// Writes the elements of `source` to `target`, a writable row-major tensor of
// the same shape whose dtype is the source's or its narrowed one; throws
// std::invalid_argument otherwise. Bools become 0 or 1. Narrowing casts as JAX
// does, and the result is false if it changed an integer or made a finite
// float infinite.
bool CopyInto(const TensorInfo& source, const TensorInfo& target);

// Returns those of `facts` (kBoolBytes, kOverflow) that hold for `source`.
Reasons Scan(const TensorInfo& source, Reasons facts);

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_COPY_H_
