#include "plugin/dlpack/ledger.h"

#include <doctest.h>

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "plugin/dlpack/platform.h"
#include "tests/threads/on_threads.h"

namespace xla_bridge {
namespace {

constexpr int kRounds = 500;

// The ledger reads no memory, so any address will do.
ByteRange Region(int number) {
  const uintptr_t begin = uintptr_t{4096} * (number + 1);
  return {begin, begin + 64};
}

Tensor Lend(ByteRange bytes, const std::string& borrower, Owner owner = {}) {
  const TensorInfo info =
      MakeInfo(reinterpret_cast<void*>(bytes.begin), kHost,
               DType::FromName("uint8"), {static_cast<int64_t>(bytes.size())});
  return EnterInLedger(Tensor(info, std::move(owner)), Ownership::kLoan,
                       "lender", borrower);
}

TEST_CASE("each thread finds its own loan for as long as it holds it") {
  OnThreads([](int thread) {
    const ByteRange bytes = Region(thread);
    const std::string name = std::to_string(thread);
    for (int round = 0; round < kRounds; ++round) {
      // This one ends unsorted, unless another thread's query comes between.
      Lend(bytes, "brief");
      CHECK(!IsOnLoan(bytes));
      const Tensor loan = Lend(bytes, name);
      const std::vector<LedgerEntry> found = FindInLedger(bytes);
      CHECK((found.size() == 1 && found[0].borrower == name));
    }
  });
  CHECK(GetStats().live_loans == 0);
}

TEST_CASE("a lasting loan stays listed while others of its bytes come and go") {
  const ByteRange bytes = Region(0);
  const Tensor lasting = Lend(bytes, "lasting");
  OnThreads([&](int) {
    for (int round = 0; round < kRounds; ++round) {
      const Tensor loan = Lend(bytes, "brief");
      const int64_t count = CountInLedger(bytes);
      CHECK(count >= 2);
      CHECK(count <= 1 + kThreads);
    }
  });
  CHECK(CountInLedger(bytes) == 1);
  CHECK(FindInLedger(bytes).at(0).borrower == "lasting");
}

TEST_CASE("the thread that drops the last view unlists, and then frees") {
  std::atomic<int> freed{0};
  std::array<std::vector<Tensor>, kThreads> views;
  for (int round = 0; round < kRounds; ++round) {
    const Owner memory(nullptr, [&freed, round](void*) {
      CHECK(!IsOnLoan(Region(round)));
      ++freed;
    });
    const Tensor loan = Lend(Region(round), "many", memory);
    for (std::vector<Tensor>& held : views) held.push_back(loan.View());
  }
  CHECK(GetStats().live_loans == kRounds);
  OnThreads([&](int thread) { views[thread].clear(); });
  CHECK(freed == kRounds);
  CHECK(GetStats().live_loans == 0);
}

TEST_CASE("no count of a hand-off is lost or seen in part") {
  const auto copies = [] {
    return GetStats().by_action[static_cast<size_t>(Action::kCopy)];
  };
  OnThreads([&](int) {
    for (int round = 0; round < kRounds; ++round) {
      CountHandOffs(Action::kCopy, {1, 8});
      const Tally seen = copies();
      CHECK(seen.nbytes == 8 * seen.count);
    }
  });
  CHECK(copies().count == kThreads * kRounds);
}

}  // namespace
}  // namespace xla_bridge
