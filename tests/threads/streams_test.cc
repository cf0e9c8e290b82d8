// Runs on the simulated driver, which ./dev tsan puts on the library path.

#include <dlfcn.h>
#include <doctest.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <utility>

#include "plugin/streams/release.h"
#include "plugin/streams/stream.h"
#include "tests/threads/on_threads.h"

namespace xla_bridge::streams {
namespace {

constexpr int kRounds = 100;

DLDevice Gpu(int number) { return {kDLCUDA, number % 2}; }

// Queues `work` on `stream`, as a kernel would be.
void Launch(Stream stream, std::function<void()> work) {
  using Work = std::function<void()>;
  using LaunchHostFunc = int (*)(intptr_t, void (*)(void*), void*);
  static const auto launch = reinterpret_cast<LaunchHostFunc>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuLaunchHostFunc"));
  const auto run = [](void* queued) {
    (*std::unique_ptr<Work>(static_cast<Work*>(queued)))();
  };
  CHECK(launch(stream.handle, run, new Work(std::move(work))) == 0);
}

// Long enough that whatever does not wait for the stream comes first.
void Dawdle() { std::this_thread::sleep_for(std::chrono::microseconds(500)); }

TEST_CASE("a stream reads what the stream that it was ordered after wrote") {
  const Stream reader = NewStream(Gpu(0));
  // Not atomic, so that ThreadSanitizer also reports a wait that is missing.
  std::array<std::array<int, kRounds>, kThreads> written{};
  int sum = 0;
  OnThreads([&](int thread) {
    const Stream writer = NewStream(Gpu(thread));
    for (int& slot : written[thread]) {
      Launch(writer, [&slot] {
        Dawdle();
        slot = 1;
      });
      Order(reader, writer);
      Launch(reader, [&] { sum += slot; });
    }
  });
  Synchronize(reader);
  CHECK(sum == kThreads * kRounds);
}

TEST_CASE("held memory is freed once, and after its reader has passed") {
  // Two threads share each reader, and so its queue of held loans.
  const std::array readers = {NewStream(Gpu(0)), NewStream(Gpu(1))};
  std::array<std::array<bool, kRounds>, kThreads> was_read{};
  std::atomic<int> freed{0};
  OnThreads([&](int thread) {
    const Stream reader = readers[thread % 2];
    for (bool& read : was_read[thread]) {
      Launch(reader, [&read] {
        Dawdle();
        read = true;
      });
      Owner held(&read, [&](void*) {
        CHECK(read);
        ++freed;
        ReleaseFinished();  // A deleter may run any code, such as a hand-off.
      });
      ReleaseAfter(reader, {nullptr, std::nullopt, std::move(held)});
      ReleaseFinished();
      if (thread == 0) AwaitReleases();
    }
  });
  AwaitReleases();
  CHECK(freed == kThreads * kRounds);
}

TEST_CASE("a lender that gets its export back at once reuses it in order") {
  const Stream lender = NewStream(Gpu(0));
  std::promise<void> opened;
  const std::shared_future<void> gate = opened.get_future();
  std::array<int, kThreads> memory{};
  std::array<int, kThreads> seen{};
  memory.fill(1);
  OnThreads([&](int thread) {
    const Stream reader = NewStream(Gpu(thread));
    Launch(reader, [&, gate, thread] {
      gate.wait();
      Dawdle();
      seen[thread] = memory[thread];
    });
    Owner exported = std::make_shared<int>();
    const std::weak_ptr<void> watch = exported;
    ReleaseAfter(reader, {std::move(exported), lender, nullptr});
    CHECK(watch.expired());
    Launch(lender, [&, thread] { memory[thread] = 2; });
  });
  opened.set_value();
  Synchronize(lender);
  for (int thread = 0; thread < kThreads; ++thread) {
    CHECK(seen[thread] == 1);
    CHECK(memory[thread] == 2);
  }
}

}  // namespace
}  // namespace xla_bridge::streams
