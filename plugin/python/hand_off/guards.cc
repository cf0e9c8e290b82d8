#include "plugin/python/hand_off/guards.h"

#include <algorithm>
#include <cstdint>
#include <unordered_set>
#include <utility>
#include <vector>

#include "plugin/dlpack/error.h"
#include "plugin/python/gil.h"
#include "plugin/python/hand_off/hooks.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

// The addresses of the guarded loans that are not over.
std::unordered_multiset<uintptr_t>& LiveAddresses() {
  static auto* const addresses = new std::unordered_multiset<uintptr_t>;
  return *addresses;
}

nb::handle DeleteName() {
  static const nb::handle name = Interned("delete");
  return name;
}

// One guarded loan. It is over once JAX has let go of it, or its lender is
// gone.
class GuardedLoan {
 public:
  GuardedLoan(TensorInfo info, std::shared_ptr<const Guarding> guarding)
      : info(std::move(info)), guarding(std::move(guarding)) {
    LiveAddresses().insert(this->info.address());
  }

  bool is_over() const { return is_over_; }
  void set_watch(Owner watch) { watch_ = std::move(watch); }

  bool Guards(uintptr_t array) const { return Find(array) != exports_.end(); }

  void Guard(uintptr_t array, nb::handle buffer) {
    const nb::object alias = guarding->alias(buffer);
    // `live_arrays` lists the alias. This marks it as one that needs no guard,
    // and keeps a program from deleting it.
    AttributesOf(alias)[DeleteName()] = guarding->release_exports;
    nb::object exported = guarding->export_alias(alias, guarding->stream);
    if (!is_over_) exports_.emplace_back(array, std::move(exported));
  }

  void Lift(uintptr_t array) {
    const auto found = Find(array);
    if (found == exports_.end()) return;
    nb::object exported = found->second;
    exports_.erase(found);
    exported.reset();
    guarding->release_exports();
  }

  void End() {
    if (std::exchange(is_over_, true)) return;
    LiveAddresses().erase(LiveAddresses().find(info.address()));
    watch_.reset();
    while (!exports_.empty()) Lift(exports_.back().first);
  }

  // The lender's last reads may still be queued on `reader`, and a donation
  // must not overtake them.
  void OnLenderGone(streams::Stream reader) {
    if (!guarding->compute) return;
    const streams::KeepCurrentDevice kept;
    try {
      streams::Order(*guarding->compute, reader);
    } catch (const Error&) {
      return;  // One of the streams is being captured, so the guard stays.
    }
    End();
  }

  const TensorInfo info;
  const std::shared_ptr<const Guarding> guarding;

 private:
  // By the id of the array that each goes with.
  using Exports = std::vector<std::pair<uintptr_t, nb::object>>;

  Exports::const_iterator Find(uintptr_t array) const {
    return std::find_if(exports_.begin(), exports_.end(),
                        [&](const auto& each) { return each.first == array; });
  }

  bool is_over_ = false;
  Owner watch_;
  Exports exports_;
};

// What Python sees of a loan.
struct LoanHandle {
  std::shared_ptr<GuardedLoan> loan;
};

// The loans that one array is guarded for. It is the array's attribute
// `delete`, since deleting the array has to lift its guards too.
class ArrayGuards {
 public:
  explicit ArrayGuards(nb::handle array)
      : array_(array), id_(reinterpret_cast<uintptr_t>(array.ptr())) {}
  ArrayGuards(ArrayGuards&&) = default;
  ~ArrayGuards() {
    if (loans_.empty() || Py_IsInitialized() == 0) return;
    const nb::error_scope pending;
    try {
      LiftAll();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("the end of a guarded array");
    }
  }

  static void Add(const std::shared_ptr<GuardedLoan>& loan, nb::handle array,
                  nb::handle buffer) {
    nb::dict attributes = AttributesOf(array);
    nb::object guards = nb::borrow(Lookup(attributes, DeleteName()));
    if (!guards.is_valid()) {
      guards = nb::cast(ArrayGuards(array));
      attributes[DeleteName()] = guards;
    }
    auto& self = nb::cast<ArrayGuards&>(guards);
    self.loans_.push_back(loan);
    loan->Guard(self.id_, buffer);
  }

  void Delete() {
    const nb::object array = array_();
    if (array.is_none()) return;
    array.type().attr(DeleteName())(array);
    LiftAll();
  }

 private:
  void LiftAll() {
    const streams::KeepCurrentDevice kept;
    for (const auto& loan : std::exchange(loans_, {})) {
      loan->Lift(id_);
      if (!loan->is_over()) {
        hook_caller(loan->guarding->guard_aliases, LoanHandle{loan}, id_);
      }
    }
  }

  nb::weakref array_;
  uintptr_t id_;
  std::vector<std::shared_ptr<GuardedLoan>> loans_;
};

// Owns a loan's memory for JAX, and so learns when JAX lets go.
struct Held {
  Owner memory;
  std::shared_ptr<GuardedLoan> loan;

  static void Release(void* payload) {
    const std::unique_ptr<Held> self(static_cast<Held*>(payload));
    try {
      self->loan->End();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("the end of a guarded loan");
    }
  }
};

}  // namespace

nb::object AdoptGuarded(Tensor tensor, Source& lender,
                        std::shared_ptr<const Guarding> guarding,
                        const std::function<nb::object(Tensor)>& adopt) {
  const auto loan =
      std::make_shared<GuardedLoan>(tensor.info(), std::move(guarding));
  tensor.set_owner(OwnUnderGil(Held::Release, new Held{tensor.owner(), loan}));
  if (const auto& compute = loan->guarding->compute) {
    const auto on_gone = [weak = std::weak_ptr(loan)](streams::Stream reader) {
      if (const auto alive = weak.lock()) alive->OnLenderGone(reader);
    };
    loan->set_watch(lender.WatchLender(compute->device, on_gone));
  }
  nb::object array = adopt(std::move(tensor));
  ArrayGuards::Add(loan, array, array);
  return array;
}

void BindGuards(nb::module_& m) {
  nb::class_<Guarding>(m, "Guarding")
      .def(
          "__init__",
          [](Guarding* self, std::optional<streams::Stream> compute,
             nb::object stream, nb::object alias, nb::object export_alias,
             nb::object release_exports, nb::object guard_aliases) {
            new (self) Guarding{compute,
                                std::move(stream),
                                std::move(alias),
                                std::move(export_alias),
                                std::move(release_exports),
                                std::move(guard_aliases)};
          },
          nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg());
  nb::class_<ArrayGuards>(m, "ArrayGuards")
      .def("__call__", &ArrayGuards::Delete);
  nb::class_<LoanHandle>(m, "GuardedLoan")
      .def_prop_ro(
          "info", [](const LoanHandle& self) { return self.loan->info; },
          nb::rv_policy::move)
      .def("guards",
           [](const LoanHandle& self, nb::handle array) {
             return self.loan->Guards(reinterpret_cast<uintptr_t>(array.ptr()));
           })
      .def("guard",
           [](const LoanHandle& self, nb::handle array, nb::handle buffer) {
             ArrayGuards::Add(self.loan, array, buffer);
           });
  m.def("is_guarded",
        [](uintptr_t address) { return LiveAddresses().count(address) > 0; });
}

}  // namespace xla_bridge
