#include "plugin/copy/copy.h"

#include <doctest.h>

#include <cstdint>
#include <numeric>
#include <thread>
#include <vector>

#include "plugin/copy/large_blocks.h"
#include "plugin/dlpack/platform.h"
#include "tests/threads/on_threads.h"

namespace xla_bridge {
namespace {

constexpr int64_t kRows = 67;
constexpr int64_t kColumns = 131;
constexpr int kRounds = 10;
// Splits a matrix into dozens of tasks, so each call starts threads of its own.
constexpr Tuning kSmallTasks{/*task_bytes=*/512};

template <typename T>
TensorInfo View(std::vector<T>& values, const char* dtype, const Dims& shape,
                const Dims& strides = {}) {
  return MakeInfo(values.data(), kHost, DType::FromName(dtype), shape, strides);
}

template <typename T>
std::vector<T> Ramp() {
  std::vector<T> values(kRows * kColumns);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

TEST_CASE("threads copy and transpose one source at once") {
  std::vector<int32_t> values = Ramp<int32_t>();
  std::vector<int32_t> expected;
  for (int64_t column = 0; column < kColumns; ++column) {
    for (int64_t row = 0; row < kRows; ++row) {
      expected.push_back(values[row * kColumns + column]);
    }
  }
  const TensorInfo rows = View(values, "int32", {kRows, kColumns});
  const TensorInfo columns =
      View(values, "int32", {kColumns, kRows}, {1, kColumns});
  OnThreads([&](int) {
    for (int round = 0; round < kRounds; ++round) {
      std::vector<int32_t> plain(values.size(), -1);
      std::vector<int32_t> transposed(values.size(), -1);
      const TensorInfo first = View(plain, "int32", rows.shape);
      const TensorInfo second = View(transposed, "int32", columns.shape);
      std::vector<CopyJob> jobs = {{&rows, &first}, {&columns, &second}};
      CopyAll(jobs, kSmallTasks);
      CHECK(plain == values);
      CHECK(transposed == expected);
    }
  });
}

TEST_CASE("an overflow in many tasks marks its own job and no other") {
  std::vector<int64_t> small = Ramp<int64_t>();
  std::vector<int64_t> large = small;
  for (int64_t& value : large) value += int64_t{1} << 40;
  const Dims shape = {kRows, kColumns};
  const TensorInfo fits = View(small, "int64", shape);
  const TensorInfo overflows = View(large, "int64", shape);
  const std::vector<int32_t> expected = Ramp<int32_t>();
  OnThreads([&](int) {
    for (int round = 0; round < kRounds; ++round) {
      std::vector<int32_t> wrapped(small.size(), -1);
      std::vector<int32_t> exact(small.size(), -1);
      const TensorInfo first = View(wrapped, "int32", shape);
      const TensorInfo second = View(exact, "int32", shape);
      std::vector<CopyJob> jobs = {{&overflows, &first}, {&fits, &second}};
      CopyAll(jobs, kSmallTasks);
      CHECK(jobs[0].overflowed);
      CHECK(!jobs[1].overflowed);
      CHECK(exact == expected);
      CHECK(Scan(overflows, kOverflow, kSmallTasks) == kOverflow);
      CHECK(Scan(fits, kOverflow, kSmallTasks) == 0);
    }
  });
}

TEST_CASE("a spare block goes to one thread at a time") {
  OnThreads([](int thread) {
    for (int round = 0; round < 200; ++round) {
      const Owner block = AllocateLargeBlock(kHugePage);
      int& mark = *static_cast<int*>(block.get());
      mark = thread;
      if (round % 50 == thread) CHECK(DropSpareBlocks() % kHugePage == 0);
      std::this_thread::yield();
      CHECK(mark == thread);
    }
  });
  const size_t spare = DropSpareBlocks();
  CHECK(spare >= kHugePage);
  CHECK(spare <= kThreads * kHugePage);
}

}  // namespace
}  // namespace xla_bridge
