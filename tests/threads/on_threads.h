#ifndef TESTS_THREADS_ON_THREADS_H_
#define TESTS_THREADS_ON_THREADS_H_

#include <atomic>
#include <thread>
#include <vector>

namespace xla_bridge {

inline constexpr int kThreads = 4;

// Calls `run` with each number below kThreads, all at once, and waits for them.
// `run` may CHECK, but not REQUIRE, which throws.
template <typename Run>
void OnThreads(Run run) {
  std::atomic<int> started{0};
  std::vector<std::thread> threads;
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      ++started;
      while (started < kThreads) std::this_thread::yield();
      run(i);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace xla_bridge

#endif  // TESTS_THREADS_ON_THREADS_H_
