#ifndef PLUGIN_COPY_PARALLEL_H_
#define PLUGIN_COPY_PARALLEL_H_

#include <cstdint>
#include <functional>

namespace xla_bridge {

// How many threads, the caller's among them, are worth using for `tasks`.
int ThreadsFor(int64_t tasks);

// Calls `run`, which must not throw, for each number below `count`. The threads
// last only for the call: that costs microseconds beside tasks of megabytes,
// and leaves no pool for a fork to break.
void ParallelFor(int64_t count, int threads,
                 const std::function<void(int64_t)>& run);

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_PARALLEL_H_
