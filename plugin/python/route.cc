// The hot loop. A Route takes a tree to one framework: it shares or copies the
// plain host tensors itself, and leaves every other leaf, and every error, to
// the general hand-off in Python. Both ask the same planner.

#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "plugin/copy/allocation.h"
#include "plugin/copy/copy.h"
#include "plugin/dlpack/ledger.h"
#include "plugin/dlpack/planner.h"
#include "plugin/dlpack/platform.h"
#include "plugin/python/bindings.h"
#include "plugin/python/capsule.h"
#include "plugin/python/casters.h"
#include "plugin/python/gil.h"
#include "plugin/python/tree.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

// A framework's way of adopting a tensor on one device.
class Intake {
 public:
  static Intake OfTensors(nb::object adopt) {
    return Intake(std::move(adopt), std::nullopt, nullptr);
  }
  static Intake OfCapsules(nb::object adopt, const nb::args& arguments) {
    return Intake(std::move(adopt), nb::borrow<nb::tuple>(arguments), nullptr);
  }
  static std::optional<Intake> ByExchange(nb::handle type) {
    const DLPackExchangeAPI* api = FindExchangeApi(type);
    if (!api || !api->managed_tensor_to_py_object_no_sync) return std::nullopt;
    return Intake(nb::none(), std::nullopt, api);
  }

  nb::object Adopt(Tensor tensor) const {
    if (api_ != nullptr) return OfferByExchange(std::move(tensor), *api_);
    if (arguments_) return OfferCapsule(std::move(tensor), adopt_, *arguments_);
    return adopt_(nb::cast(std::move(tensor)));
  }

 private:
  Intake(nb::object adopt, std::optional<nb::tuple> arguments,
         const DLPackExchangeAPI* api)
      : adopt_(std::move(adopt)), arguments_(std::move(arguments)), api_(api) {}

  nb::object adopt_;
  std::optional<nb::tuple> arguments_;  // Those that follow the capsule.
  const DLPackExchangeAPI* api_;
};

struct Peeked {
  Tensor tensor;
  nb::object on_share;  // If valid, to be called with the leaf before a share.
};

// A type's `peek(leaf)` has no side effect. It returns None if the leaf is not
// plain, or a capsule that owns the memory, or a tuple of: a capsule, or the
// leaf if it has the C exchange API, that only describes the memory; its owner;
// the address at which the owner's memory ends; and `on_share` or None.
std::optional<Peeked> Peek(const TensorType& type, nb::handle leaf) {
  const nb::object seen = type.peek(leaf);
  if (seen.is_none()) return std::nullopt;
  if (!PyTuple_CheckExact(seen.ptr())) return Peeked{TakeCapsule(seen), {}};
  const auto parts = nb::borrow<nb::tuple>(seen);
  const nb::object described = parts[0];
  TensorInfo info = described.is(leaf) && type.exchange_api != nullptr
                        ? DescribeByExchange(*type.exchange_api, leaf)
                        : DescribeCapsule(described);
  if (info.Extent().end > nb::cast<uintptr_t>(parts[2])) return std::nullopt;
  nb::object on_share = parts[3];
  if (on_share.is_none()) on_share.reset();
  return Peeked{Tensor(std::move(info), OwnObject(parts[1])),
                std::move(on_share)};
}

// The results so far, by the address of their source.
using Ties =
    std::unordered_multimap<uintptr_t, std::pair<TensorInfo, nb::handle>>;

class Route {
 public:
  // `intakes` has an entry for each CPU device id, if `keeps_cpu_ids`.
  Route(const TypeTable& types, Capabilities capabilities,
        std::vector<Intake> intakes, bool keeps_cpu_ids, nb::object narrows,
        nb::object general)
      : types_(types),
        capabilities_(std::move(capabilities)),
        intakes_(std::move(intakes)),
        keeps_cpu_ids_(keeps_cpu_ids),
        narrows_(std::move(narrows)),
        general_(std::move(general)) {}

  nb::object HandOff(nb::handle root, nb::handle device, nb::handle copy,
                     nb::handle donate, nb::handle order,
                     nb::handle narrow) const {
    const Request request = ParseRequest(copy, donate, order, narrow);
    RunQueuedReleases();
    bool plain = device.is_none() && !request.donate && request.copy != true;
    if (const TensorType* type = types_.Find(root); plain && type != nullptr) {
      if (nb::object result = TryLeaf(*type, root, request, nullptr)) {
        return result;
      }
      plain = false;
    }

    Tree tree(root, types_);
    std::vector<nb::object> leaves = tree.leaves();
    std::vector<size_t> remaining;
    Ties ties;
    if (plain) ties.reserve(leaves.size());
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (IsPlainValue(leaves[i])) continue;
      const TensorType* type = plain ? types_.Find(leaves[i]) : nullptr;
      nb::object result;
      if (type != nullptr) result = TryLeaf(*type, leaves[i], request, &ties);
      if (result.is_valid()) {
        leaves[i] = std::move(result);
      } else {
        remaining.push_back(i);
      }
    }
    if (remaining.empty()) return tree.Rebuild(leaves);
    return general_(nb::cast(std::move(tree)), leaves, remaining, device,
                    nb::cast(request, nb::rv_policy::copy));
  }

 private:
  // Null if the leaf needs the general hand-off. That meets any error again,
  // and knows the leaf's path.
  nb::object TryLeaf(const TensorType& type, nb::handle leaf,
                     const Request& request, Ties* ties) const {
    if (type.peek.is_none() || type.framework == capabilities_.name) return {};
    try {
      std::optional<Peeked> peeked = Peek(type, leaf);
      if (!peeked) return {};
      if (type.access != Access::kWritable) {
        peeked->tensor.set_access(type.access);
      }
      if (ties == nullptr) return Take(type, leaf, std::move(*peeked), request);

      TensorInfo info = peeked->tensor.info();
      for (auto [it, end] = ties->equal_range(info.address()); it != end;
           ++it) {
        const auto& [other, result] = it->second;
        if (info.IsTiedTo(other)) return nb::borrow(result);
      }
      nb::object result = Take(type, leaf, std::move(*peeked), request);
      if (const uintptr_t address = info.address(); result && address != 0) {
        ties->emplace(address, std::pair(std::move(info), nb::handle(result)));
      }
      return result;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
    return {};
  }

  nb::object Take(const TensorType& type, nb::handle leaf, Peeked peeked,
                  const Request& request) const {
    Tensor& tensor = peeked.tensor;
    const TensorInfo& source = tensor.info();
    const DLDevice device = keeps_cpu_ids_ ? source.device : kHost;
    if (source.device.device_type != kDLCPU || source.size() == 0 ||
        static_cast<size_t>(device.device_id) >= intakes_.size()) {
      return {};
    }
    const Destination to{capabilities_, device,
                         source.dtype.is_wide() && nb::bool_(narrows_())};

    // A copy checks for overflow as it goes.
    const Reasons to_scan = FactsToScan(source, to, request);
    Reasons facts = 0;
    if ((to_scan & kBoolBytes) != 0) {
      const ReleaseGilFor unlocked(source.nbytes());
      facts = Scan(source, kBoolBytes);
    }
    const Plan plan = MakePlan(source, facts, to, request);

    if (plan.action == Action::kCopy) {
      Tensor copy = Allocate(plan.dtype, source.shape);
      {
        const ReleaseGilFor unlocked(source.nbytes());
        const bool kept = CopyInto(source, copy.info());
        if (!kept && (to_scan & kOverflow) != 0) return {};
      }
      tensor = std::move(copy);
    } else if (plan.action != Action::kShare) {
      return {};
    } else if (peeked.on_share.is_valid()) {
      peeked.on_share(leaf);
    }

    tensor.set_device(device);
    const int64_t nbytes = tensor.info().nbytes();
    nb::object result = intakes_[device.device_id].Adopt(EnterInLedger(
        std::move(tensor),
        plan.action == Action::kShare ? Tenure::kLoan : Tenure::kCopy,
        type.framework, capabilities_.name));
    CountHandOff(plan.action, nbytes);
    return result;
  }

  const TypeTable& types_;
  Capabilities capabilities_;
  std::vector<Intake> intakes_;
  bool keeps_cpu_ids_;
  nb::object narrows_;
  nb::object general_;
};

}  // namespace

void BindRoute(nb::module_& m) {
  nb::class_<Intake>(m, "Intake")
      .def_static("of_tensors", Intake::OfTensors)
      .def_static("of_capsules", Intake::OfCapsules)
      .def_static("by_exchange", Intake::ByExchange)
      .def("adopt", [](const Intake& self, const Tensor& tensor) {
        return self.Adopt(tensor.View());
      });

  nb::class_<Route>(m, "Route")
      .def(nb::init<const TypeTable&, Capabilities, std::vector<Intake>, bool,
                    nb::object, nb::object>(),
           nb::keep_alive<1, 2>())
      .def("hand_off", &Route::HandOff, nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none());
}

}  // namespace xla_bridge
