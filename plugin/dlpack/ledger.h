// The process-wide record of memory that a framework has adopted and still
// holds, and of how many hand-offs there have been. Thread-safe and fork-safe.

#ifndef PLUGIN_DLPACK_LEDGER_H_
#define PLUGIN_DLPACK_LEDGER_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "plugin/dlpack/planner.h"
#include "plugin/dlpack/tensor.h"

namespace xla_bridge {

// How the borrower came by the memory.
enum class Tenure : uint8_t { kLoan, kMove, kCopy };

struct LedgerEntry {
  ByteRange bytes;
  Tenure tenure;
  std::string lender;
  std::string borrower;
};

// Returns `tensor`, listed in the ledger until its last view is dropped.
Tensor EnterInLedger(Tensor tensor, Tenure tenure, std::string_view lender,
                     std::string_view borrower);

// The ledger at one moment, indexed for many queries.
class LedgerSnapshot {
 public:
  LedgerSnapshot();

  std::vector<LedgerEntry> Overlapping(ByteRange bytes) const;

 private:
  std::vector<LedgerEntry> entries_;  // By their first byte.
  std::vector<uintptr_t> reach_;      // The greatest end of entries_[0..i].
};

struct Tally {
  int64_t count = 0;
  int64_t nbytes = 0;

  Tally& operator+=(Tally other) {
    count += other.count;
    // A broadcast can claim nearly 2^63 bytes.
    if (__builtin_add_overflow(nbytes, other.nbytes, &nbytes))
      nbytes = INT64_MAX;
    return *this;
  }
};

struct Stats {
  std::array<Tally, 3> by_action;  // Shares, copies and transfers.
  int64_t live_loans = 0;
};

// `action` is not kRefuse.
void CountHandOffs(Action action, Tally tally);

Stats GetStats();

}  // namespace xla_bridge

#endif  // PLUGIN_DLPACK_LEDGER_H_
