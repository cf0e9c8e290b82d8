#include "plugin/copy/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace xla_bridge {
namespace {

// More than this many do not add memory bandwidth.
constexpr int kMaxThreads = 8;

}  // namespace

int ThreadsFor(int64_t tasks) {
  cpu_set_t allowed;
  if (tasks < 2) return 1;
  // It fails only where there are more processors than the set can hold.
  const int processors = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                             ? CPU_COUNT(&allowed)
                             : kMaxThreads;
  return static_cast<int>(std::min<int64_t>({tasks, processors, kMaxThreads}));
}

void ParallelFor(int64_t count, int threads,
                 const std::function<void(int64_t)>& run) {
  std::atomic<int64_t> next{0};
  const auto work = [&] {
    for (int64_t task = next++; task < count; task = next++) run(task);
  };
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    for (int i = 1; i < threads; ++i) others.emplace_back(work);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // At the limit of threads, those that there are do it all.
  }
  work();
  for (std::thread& thread : others) thread.join();
}

}  // namespace xla_bridge
