// Owners that must be released under the GIL, and may be dropped without it.

#ifndef PLUGIN_PYTHON_GIL_H_
#define PLUGIN_PYTHON_GIL_H_

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

#include "plugin/dlpack/tensor.h"

namespace xla_bridge {

// An owner that calls `release(payload)` once, holding the GIL. Dropped on a
// Python thread it does so at once. A runtime's own worker must not wait for
// the GIL, whose holder may be waiting for that worker, so it queues the call.
// Once the interpreter is shutting down the payload is leaked.
Owner OwnUnderGil(void (*release)(void*), void* payload);

Owner OwnObject(nanobind::object object);

// Makes the queued calls, which the main thread does by itself when it next
// runs Python code, and ends the GPU loans whose readers have finished.
// Requires the GIL.
void RunQueuedReleases();

// Registers the exit and fork hooks that the above rely on.
void InstallReleaseHooks();

// Lets other threads run during work on `nbytes` of memory, unless getting the
// GIL back would cost more than the work.
class ReleaseGilFor {
 public:
  explicit ReleaseGilFor(int64_t nbytes) {
    if (nbytes >= kWorthReleasing) released_.emplace();
  }

 private:
  static constexpr int64_t kWorthReleasing = int64_t{64} << 10;

  std::optional<nanobind::gil_scoped_release> released_;
};

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_GIL_H_
