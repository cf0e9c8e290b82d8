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

// Marks a call that may give up the GIL. Python ends a daemon thread that asks
// for the GIL during its shutdown, which aborts the process if C++ frames are
// in the way. So exit waits for these calls, and another thread that starts one
// afterwards gets a SystemExit, which ends it quietly.
class DelaysExit {
 public:
  DelaysExit();
  DelaysExit(const DelaysExit&) = delete;
  DelaysExit& operator=(const DelaysExit&) = delete;
  ~DelaysExit();
};

// Lets other threads run during work on `nbytes` of memory, unless getting the
// GIL back would cost more than the work.
class ReleaseGilFor {
 public:
  explicit ReleaseGilFor(int64_t nbytes) {
    if (nbytes >= kWorthReleasing) released_.emplace();
  }
  ReleaseGilFor(const ReleaseGilFor&) = delete;
  ReleaseGilFor& operator=(const ReleaseGilFor&) = delete;
  ~ReleaseGilFor();

 private:
  static constexpr int64_t kWorthReleasing = int64_t{64} << 10;

  std::optional<nanobind::gil_scoped_release> released_;
};

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_GIL_H_
