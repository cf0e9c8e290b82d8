#include "plugin/python/batch.h"

#include <algorithm>
#include <exception>
#include <map>

#include "plugin/copy/allocation.h"
#include "plugin/copy/copy.h"
#include "plugin/dlpack/platform.h"
#include "plugin/python/capsule.h"
#include "plugin/python/casters.h"
#include "plugin/python/gil.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

// Drops an error in `attempt`. The leaf then has no result, so the general
// hand-off meets the error again, and knows the leaf's path.
template <typename Attempt>
void Try(Attempt attempt) {
  try {
    attempt();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

// A type's `peek(leaf)` has no side effect. It returns one of:
// - None, if the leaf is not plain;
// - a capsule that owns the memory;
// - a tuple of a capsule, or the leaf if it has the C exchange API, that only
//   describes the memory; its owner; the address at which the owner's memory
//   ends; and `on_share` or None;
// - a function, for a lazy leaf. It takes all such leaves, computes them, and
//   returns their framework's name and a capsule or None for each.
void Batch::Run(const TypeTable& types) {
  std::map<PyObject*, std::pair<nb::object, std::vector<size_t>>> lazy;
  if (count_ > 1) {
    ties_.reserve(count_);
    tie_slots_.resize(2 * count_);
  }
  for (size_t i = 0; i < count_; ++i) {
    const nb::handle leaf = leaves_[i];
    const TensorType* type = types.Find(leaf);
    if (type == nullptr || type->peek.is_none() ||
        type->framework == target_.capabilities.name) {
      continue;
    }
    Try([&] {
      nb::object seen = type->peek(leaf);
      if (PyTuple_CheckExact(seen.ptr())) {
        const auto parts = nb::borrow<nb::tuple>(seen);
        const nb::object described = parts[0];
        TensorInfo info = described.is(leaf) && type->exchange_api != nullptr
                              ? DescribeByExchange(*type->exchange_api, leaf)
                              : DescribeCapsule(described);
        if (info.Extent().end > nb::cast<uintptr_t>(parts[2])) return;
        Add(i, type->framework,
            {Tensor(std::move(info), OwnObject(parts[1])), parts[3]});
      } else if (PyCapsule_CheckExact(seen.ptr())) {
        Tensor tensor = TakeCapsule(seen);
        if (type->access != Access::kWritable) tensor.set_access(type->access);
        Add(i, type->framework, {std::move(tensor), nb::none()});
      } else if (!seen.is_none()) {
        auto& [compute, indexes] = lazy[seen.ptr()];
        compute = std::move(seen);
        indexes.push_back(i);
      }
    });
  }
  for (const auto& [key, group] : lazy) AddLazy(group.first, group.second);
  current_.pieces.clear();
  if (!waiting_.empty()) CopyAndAdopt();
  for (const auto& [twin, first] : twins_) results_[twin] = results_[first];
}

void Batch::AddLazy(nb::handle compute, const std::vector<size_t>& indexes) {
  nb::list leaves;
  for (const size_t index : indexes) leaves.append(leaves_[index]);
  // Not in Try: a graph that failed cannot be run again for its error.
  const nb::object computed = compute(leaves);
  lazy_names_.push_back(computed[0]);
  const auto lender = nb::cast<std::string_view>(lazy_names_.back());
  const nb::object capsules = computed[1];
  for (size_t i = 0; i < indexes.size(); ++i) {
    const nb::object capsule = capsules[i];
    if (capsule.is_none()) continue;
    Try([&] { Add(indexes[i], lender, {TakeCapsule(capsule), nb::none()}); });
  }
}

void Batch::Add(size_t index, std::string_view lender, Peeked peeked) {
  const TensorInfo& info = peeked.tensor.info();
  if (info.device.device_type != kDLCPU || info.size() == 0) return;
  if (count_ > 1 && IsTwin(index, lender, info)) return;

  Item& item = current_;
  item.index = index;
  item.lender = lender;
  item.on_share = std::move(peeked.on_share);
  item.assemble.reset();
  item.pieces.clear();
  if (device_.is_none()) {
    const DLDevice device = target_.keeps_cpu_ids ? info.device : kHost;
    if (!Plan(std::move(peeked.tensor), device, item)) return;
  } else {
    const nb::object found = target_.spread(device_, ToTuple(info.shape));
    if (found.is_none()) return;
    const auto& spread = nb::cast<const Spread&>(found);
    item.assemble = spread.assemble;
    item.pieces.reserve(spread.blocks.size());
    for (const Spread::Block& block : spread.blocks) {
      Tensor window(info.Window(block.starts, block.extents),
                    peeked.tensor.owner());
      if (!Plan(std::move(window), {kDLCPU, block.cpu}, item)) return;
    }
  }
  if (std::any_of(item.pieces.begin(), item.pieces.end(),
                  [](const Piece& piece) { return piece.copy.has_value(); })) {
    waiting_.push_back(std::move(item));
  } else {
    Adopt(item);
  }
}

bool Batch::IsTwin(size_t index, std::string_view lender,
                   const TensorInfo& info) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  size_t slot = (info.address() * kGoldenRatio >> 32) % tie_slots_.size();
  for (; tie_slots_[slot] != 0; slot = (slot + 1) % tie_slots_.size()) {
    const Tie& tie = ties_[tie_slots_[slot] - 1];
    if (tie.info.IsTiedTo(info) && tie.lender == lender) {
      twins_.emplace_back(index, tie.index);
      return true;
    }
  }
  ties_.push_back({info, lender, index});
  tie_slots_[slot] = static_cast<uint32_t>(ties_.size());
  return false;
}

bool Batch::Plan(Tensor source, DLDevice device, Item& item) const {
  if (static_cast<size_t>(device.device_id) >= target_.intakes.size()) {
    return false;
  }
  const TensorInfo& info = source.info();
  const Destination to{target_.capabilities, device,
                       info.dtype.is_wide() && nb::bool_(target_.narrows())};
  // A copy checks for overflow as it goes.
  const Reasons to_scan = FactsToScan(info, to, request_);
  Reasons facts = 0;
  if ((to_scan & kBoolBytes) != 0) {
    const ReleaseGilFor unlocked(info.nbytes());
    facts = Scan(info, kBoolBytes);
  }
  const auto plan = MakePlan(info, facts, to, request_);
  std::optional<Tensor> copy;
  if (plan.action == Action::kCopy) {
    copy = Allocate(plan.dtype, info.shape);
  } else if (plan.action != Action::kShare) {
    return false;
  }
  item.pieces.push_back(
      {std::move(source), device, std::move(copy), (to_scan & kOverflow) != 0});
  return true;
}

void Batch::CopyAndAdopt() {
  std::vector<CopyJob> jobs;
  int64_t nbytes = 0;
  for (const Item& item : waiting_) {
    for (const Piece& piece : item.pieces) {
      if (!piece.copy) continue;
      jobs.push_back({&piece.source.info(), &piece.copy->info()});
      nbytes += piece.copy->info().nbytes();
    }
  }
  {
    const ReleaseGilFor unlocked(nbytes);
    CheckAllocatable(nbytes);
    CopyAll(jobs);
  }
  auto job = jobs.begin();
  for (Item& item : waiting_) {
    bool overflowed = false;
    for (const Piece& piece : item.pieces) {
      if (piece.copy)
        overflowed |= (job++)->overflowed && piece.checks_overflow;
    }
    if (!overflowed) Try([&] { Adopt(item); });
  }
  waiting_.clear();
}

void Batch::Adopt(Item& item) {
  Tally shared;
  Tally copied;
  const auto adopt = [&](Piece& piece) {
    Tensor& tensor = piece.copy ? *piece.copy : piece.source;
    (piece.copy ? copied : shared) += {1, tensor.info().nbytes()};
    tensor.set_device(piece.device);
    return target_.intakes[piece.device.device_id].Adopt(EnterInLedger(
        std::move(tensor), piece.copy ? Tenure::kCopy : Tenure::kLoan,
        item.lender, target_.capabilities.name));
  };
  if (item.assemble.is_valid()) {
    nb::list adopted;
    for (Piece& piece : item.pieces) adopted.append(adopt(piece));
    results_[item.index] = item.assemble(adopted);
  } else {
    results_[item.index] = adopt(item.pieces.front());
  }
  shared_ += shared;
  copied_ += copied;
  if (shared.count > 0 && target_.secures_loans && !item.on_share.is_none()) {
    on_share_.emplace_back(std::move(item.on_share), item.index);
  }
}

void Batch::Commit() const {
  for (const auto& [on_share, index] : on_share_) on_share(leaves_[index]);
  if (shared_.count > 0) CountHandOffs(Action::kShare, shared_);
  if (copied_.count > 0) CountHandOffs(Action::kCopy, copied_);
}

}  // namespace xla_bridge
