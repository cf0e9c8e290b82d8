#include "plugin/python/hand_off/torch_storage.h"

#include <memory>
#include <utility>

#include "plugin/python/gil.h"
#include "plugin/python/hand_off/hooks.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

nb::handle RecordName() {
  static const nb::handle name = Interned("_xla_bridge_record");
  return name;
}

bool IsShared(nb::handle storage) {
  static const nb::handle name = Interned("is_shared");
  return IsTrue(storage.attr(name)());
}

uintptr_t AddressOf(nb::handle storage) {
  static const nb::handle name = Interned("data_ptr");
  return nb::cast<uintptr_t>(storage.attr(name)());
}

// The address of torch's C++ object, by which its uses are counted.
nb::object ImplementationOf(nb::handle storage) {
  static const nb::handle name = Interned("_cdata");
  return storage.attr(name);
}

void Swap(nb::handle storage, nb::handle other) {
  static const nb::handle name = Interned("_swap_data_ptr_");
  storage.attr(name)(other);
}

}  // namespace

struct StorageRecord::Allocation {
  ByteRange bytes;
  // It owns the bytes if `is_swapped`, and otherwise views them. It is None
  // for a storage that has to keep its allocation.
  nb::object other;
  nb::object implementation;
  bool is_swapped = false;
  int64_t loans = 0;
  int64_t uses_before = 0;  // Of the storage, when it was swapped.
};

StorageRecord* StorageRecord::Find(nb::handle storage) {
  const nb::handle record = Lookup(AttributesOf(storage), RecordName());
  return record.is_valid() ? nb::inst_ptr<StorageRecord>(record) : nullptr;
}

StorageRecord& StorageRecord::Of(nb::handle storage) {
  if (StorageRecord* found = Find(storage)) return *found;
  const nb::object record = nb::cast(StorageRecord());
  AttributesOf(storage)[RecordName()] = record;
  return *nb::inst_ptr<StorageRecord>(record);
}

// The callback of a weak reference to a lent tensor. A loan holds the storage,
// so the storage never dies first. Instead, its references are counted at the
// moment when the tensor dies.
struct TorchStorages::Watcher {
  const TorchStorages* storages;
  nb::handle storage;  // The loan holds it.
  nb::object base;     // Of the tensor, or None.
  nb::object tensor;   // The weak reference.
  std::function<void()> on_gone;
  References counted{};

  void Follow(nb::handle followed, nb::handle self) {
    static const nb::handle base_name = Interned("_base");
    base = followed.attr(base_name);
    tensor = nb::weakref(followed, self);
  }

  void OnDeath(nb::handle self) {
    counted = storages->Count(storage, base);
    if (!on_gone) return;
    if (counted == storages->of_temporary_[base.is_none() ? 0 : 1]) {
      std::exchange(on_gone, nullptr)();
    } else if (!base.is_none()) {
      Follow(nb::object(base), self);
    }
  }

  void Stop() {
    tensor.reset();
    base.reset();
    on_gone = nullptr;
  }
};

TorchStorages::TorchStorages(nb::handle support)
    : storage_use_count_(support.attr("storage_use_count")),
      view_of_(support.attr("view_of")),
      cpu_(support.attr("cpu")),
      support_(nb::borrow(support)) {
  if (!storage_use_count_.is_none()) Calibrate(support.attr("make_tensor"));
}

// The counts depend on the version of torch, so they are measured.
void TorchStorages::Calibrate(nb::handle make_tensor) {
  for (const bool is_view : {false, true}) {
    nb::object tensor = make_tensor(is_view);
    const nb::object storage = StorageOf(tensor);
    if (!is_view) of_sole_owner_ = Count(storage, tensor);
    const nb::object watcher = NewWatcher(tensor, storage);
    tensor.reset();
    of_temporary_[is_view ? 1 : 0] = nb::cast<Watcher&>(watcher).counted;
    nb::cast<Watcher&>(watcher).Stop();
  }
}

nb::object TorchStorages::StorageOf(nb::handle tensor) {
  static const nb::handle name = Interned("untyped_storage");
  return tensor.attr(name)();
}

ByteRange TorchStorages::BytesOf(nb::handle storage) {
  static const nb::handle size_name = Interned("nbytes");
  const auto begin = AddressOf(storage);
  return {begin, begin + nb::cast<uintptr_t>(storage.attr(size_name)())};
}

bool TorchStorages::IsTorchsAlone(nb::handle storage) {
  static const nb::handle name = Interned("resizable");
  if (IsTrue(storage.attr(name)())) return true;
  const StorageRecord* record = StorageRecord::Find(storage);
  return record != nullptr && record->is_exclusive;
}

int64_t TorchStorages::UsesOf(nb::handle implementation) const {
  return nb::cast<int64_t>(storage_use_count_(implementation));
}

TorchStorages::References TorchStorages::Count(nb::handle storage,
                                               nb::handle tensor) const {
  static const nb::handle name = Interned("_use_count");
  References counts{UsesOf(ImplementationOf(storage)),
                    Py_REFCNT(storage.ptr())};
  if (!tensor.is_none()) {
    counts[2] = nb::cast<int64_t>(tensor.attr(name)());
    counts[3] = Py_REFCNT(tensor.ptr());
  }
  return counts;
}

bool TorchStorages::IsSoleOwner(nb::handle tensor, nb::handle storage) const {
  static const nb::handle is_cpu_name = Interned("is_cpu");
  if (storage_use_count_.is_none() || !IsTorchsAlone(storage) ||
      (IsTrue(tensor.attr(is_cpu_name)) && IsShared(storage))) {
    return false;
  }
  // Each Python reference to the tensor sees it retired, so those do not count.
  References counts = Count(storage, tensor);
  counts[3] = of_sole_owner_[3];
  return counts == of_sole_owner_;
}

Owner TorchStorages::Lend(nb::handle tensor, nb::handle storage,
                          ByteRange bytes) const {
  using Allocation = StorageRecord::Allocation;
  struct Loan {
    const TorchStorages* storages;
    nb::object storage;
    std::shared_ptr<Allocation> allocation;

    void End() const {
      if (--allocation->loans > 0) return;
      std::shared_ptr<Allocation>& own = StorageRecord::Of(storage).allocation;
      if (own != allocation) return;
      if (AddressOf(storage) != allocation->bytes.begin) {
        own.reset();  // The storage has moved on, as `share_memory_` makes it.
      } else if (storages->UsesOf(allocation->implementation) <=
                 allocation->uses_before) {
        // A new user may be a NumPy view, which `resize_` must not free either.
        Swap(storage, allocation->other);
        allocation->is_swapped = false;
      }
    }
  };

  std::shared_ptr<Allocation>& own = StorageRecord::Of(storage).allocation;
  if (own == nullptr || own->bytes.begin != bytes.begin ||
      own->bytes.end != bytes.end) {
    // torch knows shared and pinned memory by what owns it.
    static const nb::handle is_pinned_name = Interned("is_pinned");
    const bool can_swap = !view_of_.is_none() && !IsShared(storage) &&
                          !IsTrue(tensor.attr(is_pinned_name)());
    if (!can_swap) CallHook(support_, "hold_in_place", tensor);
    own = std::make_shared<Allocation>(Allocation{
        bytes,
        can_swap ? view_of_(bytes.begin, cpu_, bytes.size()) : nb::none(),
        can_swap ? ImplementationOf(storage) : nb::none()});
  }
  if (own->other.is_none()) return OwnObject(nb::borrow(storage));
  auto loan = std::make_unique<Loan>(Loan{this, nb::borrow(storage), own});
  if (!own->is_swapped) {
    own->uses_before = UsesOf(own->implementation);
    Swap(storage, own->other);
    own->is_swapped = true;
  }
  ++own->loans;
  const auto end = [](void* payload) {
    const std::unique_ptr<Loan> ended(static_cast<Loan*>(payload));
    try {
      ended->End();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("the end of a loan of a torch tensor");
    }
  };
  return OwnUnderGil(end, loan.release());
}

nb::object TorchStorages::NewWatcher(nb::handle tensor,
                                     nb::handle storage) const {
  nb::object watcher = nb::cast(Watcher{this, storage, {}, {}, nullptr});
  nb::inst_ptr<Watcher>(watcher)->Follow(tensor, watcher);
  return watcher;
}

Owner TorchStorages::Watch(nb::handle tensor, nb::handle storage,
                           std::function<void()> on_gone) const {
  if (storage_use_count_.is_none() || !IsTorchsAlone(storage)) return nullptr;
  nb::object watcher = NewWatcher(tensor, storage);
  nb::inst_ptr<Watcher>(watcher)->on_gone = std::move(on_gone);
  const auto stop = [](void* payload) {
    const nb::object stopped = nb::steal(static_cast<PyObject*>(payload));
    nb::inst_ptr<Watcher>(stopped)->Stop();
  };
  return OwnUnderGil(stop, watcher.release().ptr());
}

void TorchStorages::Bind(nb::module_& m) {
  nb::class_<StorageRecord>(m, "StorageRecord")
      .def_static("of", StorageRecord::Of, nb::rv_policy::reference)
      .def_rw("is_exclusive", &StorageRecord::is_exclusive)
      .def_rw("is_transient", &StorageRecord::is_transient);
  nb::class_<Watcher>(m, "_LenderWatcher")
      .def("__call__", [](nb::handle self, nb::handle /*reference*/) {
        const nb::object kept = nb::borrow(self);
        nb::inst_ptr<Watcher>(self)->OnDeath(self);
      });
}

}  // namespace xla_bridge
