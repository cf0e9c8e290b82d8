// Memory that a move has taken out of JAX, and what JAX needs to know of it if
// another move brings it back.

#ifndef PLUGIN_PYTHON_HAND_OFF_MOVED_OUT_H_
#define PLUGIN_PYTHON_HAND_OFF_MOVED_OUT_H_

#include <nanobind/nanobind.h>

#include "plugin/dlpack/tensor.h"

namespace xla_bridge {

// Returns `tensor`, for which FindMovedOut gives `origin` until it is released.
Tensor NoteMovedOut(Tensor tensor, nanobind::object origin);

// Returns the origin of exactly these elements, or None.
nanobind::object FindMovedOut(const TensorInfo& info);

void BindMovedOut(nanobind::module_& m);

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_HAND_OFF_MOVED_OUT_H_
