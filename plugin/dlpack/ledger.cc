#include "plugin/dlpack/ledger.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "plugin/dlpack/process_wide.h"

namespace xla_bridge {
namespace {

class Listing;

// Listings by their first byte.
using Index = std::multimap<uintptr_t, const Listing*>;

// Most listings end before anything asks about them, so a new one only joins a
// list, which the next query sorts into the indexes.
struct Ledger {
  std::mutex mutex;
  Listing* unsorted = nullptr;
  // `indexes[k]` has the listings of 2^k up to 2^(k+1) bytes, so a query knows
  // how far before its own bytes one can start.
  std::array<Index, 64> indexes;
  Stats stats;
};

// An owner that is in the ledger for as long as it lives.
class Listing {
 public:
  Listing(const Tensor& tensor, Ownership ownership, std::string_view lender,
          std::string_view borrower)
      : memory_(tensor.owner()),
        entry_{tensor.info().Extent(), ownership, std::string(lender),
               std::string(borrower)} {
    Ledger& ledger = ProcessWide<Ledger>();
    const std::lock_guard lock(ledger.mutex);
    next_ = std::exchange(ledger.unsorted, this);
    if (next_ != nullptr) next_->previous_ = this;
    ledger.stats.live_loans += entry_.ownership == Ownership::kLoan ? 1 : 0;
  }

  Listing(const Listing&) = delete;
  Listing& operator=(const Listing&) = delete;

  // Unlists first and then, with no lock held, lets go of the memory: its
  // address may be reused at once, and its deleter may run any code.
  ~Listing() {
    Ledger& ledger = ProcessWide<Ledger>();
    const std::lock_guard lock(ledger.mutex);
    if (index_ != nullptr) {
      index_->erase(position_);
    } else {
      Unlink(ledger);
    }
    ledger.stats.live_loans -= entry_.ownership == Ownership::kLoan ? 1 : 0;
  }

  const Owner& memory() const { return memory_; }
  const LedgerEntry& entry() const { return entry_; }

  // Moves it from the list to its index. Requires the ledger's lock.
  void Sort(Ledger& ledger) {
    Index& index = ledger.indexes[63 - __builtin_clzl(entry_.bytes.size() | 1)];
    position_ = index.emplace(entry_.bytes.begin, this);
    index_ = &index;
    Unlink(ledger);
  }

 private:
  void Unlink(Ledger& ledger) {
    (previous_ != nullptr ? previous_->next_ : ledger.unsorted) = next_;
    if (next_ != nullptr) next_->previous_ = previous_;
  }

  Owner memory_;
  LedgerEntry entry_;
  Listing* previous_ = nullptr;
  Listing* next_ = nullptr;
  Index* index_ = nullptr;
  Index::iterator position_;
};

// Whether `matches` holds for a listing that overlaps `bytes`.
template <typename Predicate>
bool AnyOverlapping(ByteRange bytes, Predicate matches) {
  Ledger& ledger = ProcessWide<Ledger>();
  const std::lock_guard lock(ledger.mutex);
  while (ledger.unsorted != nullptr) ledger.unsorted->Sort(ledger);
  for (size_t k = 0; k < ledger.indexes.size(); ++k) {
    const Index& index = ledger.indexes[k];
    if (index.empty()) continue;
    const uintptr_t longest = (uintptr_t{2} << k) - 1;
    auto it = index.lower_bound(bytes.begin - std::min(bytes.begin, longest));
    for (; it != index.end() && it->first < bytes.end; ++it) {
      const Listing& listing = *it->second;
      if (listing.entry().bytes.end > bytes.begin && matches(listing))
        return true;
    }
  }
  return false;
}

}  // namespace

Tensor EnterInLedger(Tensor tensor, Ownership ownership,
                     std::string_view lender, std::string_view borrower) {
  tensor.set_owner(
      std::make_shared<Listing>(tensor, ownership, lender, borrower));
  return tensor;
}

std::vector<LedgerEntry> FindInLedger(ByteRange bytes) {
  std::vector<LedgerEntry> found;
  AnyOverlapping(bytes, [&](const Listing& listing) {
    const LedgerEntry& entry = listing.entry();
    const auto is_alike = [&](const LedgerEntry& other) {
      return other.ownership == entry.ownership &&
             other.lender == entry.lender && other.borrower == entry.borrower;
    };
    if (std::none_of(found.begin(), found.end(), is_alike)) {
      found.push_back(entry);
    }
    return false;
  });
  return found;
}

Tensor WithoutFormerHolder(Tensor tensor, std::string_view holder) {
  const ByteRange bytes = tensor.info().Extent();
  Owner before;
  AnyOverlapping(bytes, [&](const Listing& listing) {
    const LedgerEntry& entry = listing.entry();
    if (entry.ownership != Ownership::kLoan && entry.borrower == holder &&
        entry.bytes.begin == bytes.begin && entry.bytes.end == bytes.end) {
      before = listing.memory();
    }
    return before != nullptr;
  });
  if (before != nullptr) tensor.set_owner(std::move(before));
  return tensor;
}

int64_t CountInLedger(ByteRange bytes) {
  int64_t count = 0;
  AnyOverlapping(bytes, [&](const Listing&) { return ++count, false; });
  return count;
}

bool IsOnLoan(ByteRange bytes) {
  return AnyOverlapping(bytes, [](const Listing& listing) {
    return listing.entry().ownership == Ownership::kLoan;
  });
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
