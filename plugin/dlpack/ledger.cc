#include "plugin/dlpack/ledger.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>

#include "plugin/dlpack/process_wide.h"

namespace xla_bridge {
namespace {

class Listing;

struct Ledger {
  std::mutex mutex;
  Listing* first = nullptr;
  Stats stats;
};

// An owner that is in the ledger's list for as long as it lives.
class Listing {
 public:
  Listing(const Tensor& tensor, Tenure tenure, std::string_view lender,
          std::string_view borrower)
      : memory_(tensor.owner()),
        entry_{tensor.info().Extent(), tenure, std::string(lender),
               std::string(borrower)} {
    Ledger& ledger = ProcessWide<Ledger>();
    const std::lock_guard lock(ledger.mutex);
    next_ = std::exchange(ledger.first, this);
    if (next_ != nullptr) next_->previous_ = this;
    ledger.stats.live_loans += entry_.tenure == Tenure::kLoan ? 1 : 0;
  }

  Listing(const Listing&) = delete;
  Listing& operator=(const Listing&) = delete;

  // Unlists first and then, with no lock held, lets go of the memory: its
  // address may be reused at once, and its deleter may run any code.
  ~Listing() {
    Ledger& ledger = ProcessWide<Ledger>();
    const std::lock_guard lock(ledger.mutex);
    (previous_ != nullptr ? previous_->next_ : ledger.first) = next_;
    if (next_ != nullptr) next_->previous_ = previous_;
    ledger.stats.live_loans -= entry_.tenure == Tenure::kLoan ? 1 : 0;
  }

  const LedgerEntry& entry() const { return entry_; }
  const Listing* next() const { return next_; }

 private:
  Owner memory_;
  LedgerEntry entry_;
  Listing* previous_ = nullptr;
  Listing* next_ = nullptr;
};

}  // namespace

Tensor EnterInLedger(Tensor tensor, Tenure tenure, std::string_view lender,
                     std::string_view borrower) {
  tensor.set_owner(std::make_shared<Listing>(tensor, tenure, lender, borrower));
  return tensor;
}

LedgerSnapshot::LedgerSnapshot() {
  {
    Ledger& ledger = ProcessWide<Ledger>();
    const std::lock_guard lock(ledger.mutex);
    for (const Listing* it = ledger.first; it != nullptr; it = it->next()) {
      entries_.push_back(it->entry());
    }
  }
  std::sort(entries_.begin(), entries_.end(),
            [](const LedgerEntry& a, const LedgerEntry& b) {
              return a.bytes.begin < b.bytes.begin;
            });
  uintptr_t reach = 0;
  for (const LedgerEntry& entry : entries_) {
    reach = std::max(reach, entry.bytes.end);
    reach_.push_back(reach);
  }
}

std::vector<LedgerEntry> LedgerSnapshot::Overlapping(ByteRange bytes) const {
  std::vector<LedgerEntry> found;
  size_t i = std::upper_bound(reach_.begin(), reach_.end(), bytes.begin) -
             reach_.begin();
  for (; i < entries_.size() && entries_[i].bytes.begin < bytes.end; ++i) {
    if (entries_[i].bytes.end > bytes.begin) found.push_back(entries_[i]);
  }
  return found;
}

void CountHandOffs(Action action, Tally tally) {
  Ledger& ledger = ProcessWide<Ledger>();
  const std::lock_guard lock(ledger.mutex);
  ledger.stats.by_action.at(static_cast<size_t>(action)) += tally;
}

Stats GetStats() {
  Ledger& ledger = ProcessWide<Ledger>();
  const std::lock_guard lock(ledger.mutex);
  return ledger.stats;
}

}  // namespace xla_bridge
