#include "plugin/python/capsule.h"

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "plugin/dlpack/error.h"
#include "plugin/python/gil.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

using Legacy = DLManagedTensor;
using Versioned = DLManagedTensorVersioned;

template <typename Managed>
struct Names;

template <>
struct Names<Legacy> {
  static constexpr const char* kFresh = "dltensor";
  static constexpr const char* kSpent = "used_dltensor";
};

template <>
struct Names<Versioned> {
  static constexpr const char* kFresh = "dltensor_versioned";
  static constexpr const char* kSpent = "used_dltensor_versioned";
};

// Null unless `capsule` holds an unconsumed tensor of this version.
template <typename Managed>
Managed* Unconsumed(PyObject* capsule) {
  const char* name = Names<Managed>::kFresh;
  if (PyCapsule_IsValid(capsule, name) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, name));
}

bool IsSpent(PyObject* capsule) {
  return PyCapsule_IsValid(capsule, Names<Legacy>::kSpent) != 0 ||
         PyCapsule_IsValid(capsule, Names<Versioned>::kSpent) != 0;
}

template <typename Managed>
void CallDeleter(void* pointer) {
  auto* managed = static_cast<Managed*>(pointer);
  if (managed->deleter != nullptr) managed->deleter(managed);
}

template <typename Managed>
TensorInfo DescribeManaged(const Managed* managed) {
  if (managed == nullptr ||
      reinterpret_cast<uintptr_t>(managed) % alignof(Managed) != 0) {
    Throw(ErrorKind::kInvalidTensor, "its DLPack struct is null or misaligned");
  }
  if constexpr (std::is_same_v<Managed, Legacy>) {
    return Describe(managed->dl_tensor);
  } else {
    return Describe(*managed);
  }
}

// Returns `use(managed)` for the tensor in `capsule`, of either version.
template <typename Use>
auto WithManaged(nb::handle capsule, Use use) {
  if (auto* managed = Unconsumed<Legacy>(capsule.ptr())) return use(managed);
  if (auto* managed = Unconsumed<Versioned>(capsule.ptr())) return use(managed);
  if (IsSpent(capsule.ptr())) {
    Throw(ErrorKind::kInvalidTensor,
          "its capsule is spent: a capsule can be consumed only once");
  }
  Throw(ErrorKind::kInvalidTensor, "it gave a ", nb::inst_name(capsule).c_str(),
        " that is not a DLPack capsule");
}

template <typename Managed>
nb::object NewCapsule(Managed* managed) {
  PyObject* capsule =
      PyCapsule_New(managed, Names<Managed>::kFresh, [](PyObject* self) {
        if (auto* kept = Unconsumed<Managed>(self)) CallDeleter<Managed>(kept);
      });
  if (capsule == nullptr) {
    CallDeleter<Managed>(managed);
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

// A managed tensor whose deleter is idempotent while the Offer lives.
template <typename Managed>
class Offer {
 public:
  explicit Offer(Managed* inner) : shared_(new Shared{*inner, inner, 2}) {
    shared_->outer.manager_ctx = shared_;
    shared_->outer.deleter = [](Managed* self) {
      static_cast<Shared*>(self->manager_ctx)->Release();
    };
  }
  Offer(const Offer&) = delete;
  Offer& operator=(const Offer&) = delete;
  ~Offer() { shared_->Unref(); }

  Managed* get() const { return &shared_->outer; }

  // For a consumer that did not take the tensor.
  void Withdraw() const { shared_->Release(); }

 private:
  struct Shared {
    Managed outer;
    std::atomic<Managed*> inner;
    std::atomic<int> references;  // The Offer's, and one until released.

    void Release() {
      if (Managed* held = inner.exchange(nullptr)) {
        held->deleter(held);
        Unref();
      }
    }
    void Unref() {
      if (--references == 0) delete this;
    }
  };

  Shared* shared_;
};

[[noreturn]] void ThrowExchangeFailure() {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  Throw(ErrorKind::kInvalidTensor,
        "its C exchange API failed without a reason");
}

}  // namespace

bool IsDLPackCapsule(nb::handle object) {
  return Unconsumed<Legacy>(object.ptr()) != nullptr ||
         Unconsumed<Versioned>(object.ptr()) != nullptr ||
         IsSpent(object.ptr());
}

TensorInfo DescribeCapsule(nb::handle capsule) {
  return WithManaged(capsule,
                     [](auto* managed) { return DescribeManaged(managed); });
}

Tensor TakeCapsule(nb::handle capsule) {
  return WithManaged(capsule, [&](auto* managed) {
    using Managed = std::remove_pointer_t<decltype(managed)>;
    TensorInfo info = DescribeManaged(managed);
    Tensor tensor(std::move(info), OwnUnderGil(CallDeleter<Managed>, managed));
    PyCapsule_SetName(capsule.ptr(), Names<Managed>::kSpent);
    // Not every producer's destructor looks at the name.
    PyCapsule_SetDestructor(capsule.ptr(), nullptr);
    return tensor;
  });
}

nb::object ToCapsule(Tensor tensor, bool versioned, bool copied) {
  return versioned ? NewCapsule(std::move(tensor).Export(copied))
                   : NewCapsule(std::move(tensor).ExportLegacy());
}

nb::object OfferCapsule(Tensor tensor, nb::handle consumer,
                        const nb::tuple& arguments) {
  std::array<PyObject*, 8> stack{};
  const size_t count = arguments.size() + 1;
  if (count > stack.size()) throw std::invalid_argument("Too many arguments.");
  for (size_t i = 1; i < count; ++i) stack[i] = arguments[i - 1].ptr();

  const Offer offer(std::move(tensor).ExportLegacy());
  const nb::object capsule =
      nb::steal(PyCapsule_New(offer.get(), Names<Legacy>::kFresh, nullptr));
  nb::object result;
  if (capsule.is_valid()) {
    stack[0] = capsule.ptr();
    result = nb::steal(
        nb::detail::vectorcall(consumer.ptr(), stack.data(), count, nullptr));
  }
  if (!capsule.is_valid() || Unconsumed<Legacy>(capsule.ptr()) != nullptr) {
    // A traceback may keep the capsule.
    if (capsule) PyCapsule_SetName(capsule.ptr(), Names<Legacy>::kSpent);
    offer.Withdraw();
  }
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

const DLPackExchangeAPI* FindExchangeApi(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  constexpr int kMaxOlderTables = 16;  // The chain might be a cycle.
  const nb::object capsule =
      nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), kName));
  for (int i = 0; header != nullptr && i < kMaxOlderTables; ++i) {
    if (header->version.major == DLPACK_MAJOR_VERSION) {
      const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
      return api->managed_tensor_from_py_object_no_sync ? api : nullptr;
    }
    header = header->prev_api;
  }
  return nullptr;
}

TensorInfo DescribeByExchange(const DLPackExchangeAPI& api,
                              nb::handle producer) {
  if (api.dltensor_from_py_object_no_sync == nullptr) {
    return TakeByExchange(api, producer).info();
  }
  DLTensor tensor = {nullptr, {kDLCPU, 0}, 0, {}, nullptr, nullptr, 0};
  if (api.dltensor_from_py_object_no_sync(producer.ptr(), &tensor) != 0) {
    ThrowExchangeFailure();
  }
  return Describe(tensor);
}

Tensor TakeByExchange(const DLPackExchangeAPI& api, nb::handle producer) {
  Versioned* managed = nullptr;
  if (api.managed_tensor_from_py_object_no_sync(producer.ptr(), &managed) !=
          0 ||
      managed == nullptr) {
    ThrowExchangeFailure();
  }
  // There is no capsule to free a refused tensor, so own it first.
  Owner owner = OwnUnderGil(CallDeleter<Versioned>, managed);
  return Tensor(DescribeManaged(managed), std::move(owner));
}

nb::object OfferByExchange(Tensor tensor, const DLPackExchangeAPI& api) {
  const Offer offer(std::move(tensor).Export());
  void* result = nullptr;
  if (api.managed_tensor_to_py_object_no_sync(offer.get(), &result) != 0 ||
      result == nullptr) {
    offer.Withdraw();
    ThrowExchangeFailure();
  }
  return nb::steal(static_cast<PyObject*>(result));
}

}  // namespace xla_bridge
