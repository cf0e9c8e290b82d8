// Keeps a donating `jit` from overwriting the lender of a loan on a GPU.
//
// XLA's CPU client copies a donated view of foreign memory, but its GPU client
// writes into it. That client refuses to donate a buffer that is exported, so
// each such loan has an export of ours, its guard, while its lender lives.
//
// An export keeps its buffer alive, so it is stored among the array's
// attributes and goes with the array. If the buffer turns out to survive that,
// in an alias such as `jax.device_put` or a sharded array makes, Python looks
// the aliases up and has them guarded in their turn.

#ifndef PLUGIN_PYTHON_HAND_OFF_GUARDS_H_
#define PLUGIN_PYTHON_HAND_OFF_GUARDS_H_

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>
#include <optional>

#include "plugin/dlpack/tensor.h"
#include "plugin/python/hand_off/source.h"

namespace xla_bridge {

// How arrays are guarded on one device. `xla_bridge/frameworks/jax/guards.py`
// makes it, and says what each function does.
struct Guarding {
  std::optional<streams::Stream> compute;
  nanobind::object stream;
  nanobind::object alias;
  nanobind::object export_alias;
  nanobind::object release_exports;
  nanobind::object guard_aliases;
};

// Returns `adopt(tensor)`, which `jit` cannot donate while `lender` is alive.
nanobind::object AdoptGuarded(
    Tensor tensor, Source& lender, std::shared_ptr<const Guarding> guarding,
    const std::function<nanobind::object(Tensor)>& adopt);

void BindGuards(nanobind::module_& m);

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_HAND_OFF_GUARDS_H_
