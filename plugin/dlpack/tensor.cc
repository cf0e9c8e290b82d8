#include "plugin/dlpack/tensor.h"

#include "plugin/dlpack/error.h"

namespace xla_bridge {
namespace {

template <typename Managed>
class Imported {
 public:
  explicit Imported(Managed* managed) : managed_(managed) {}
  Imported(const Imported&) = delete;
  Imported& operator=(const Imported&) = delete;
  ~Imported() {
    if (managed_->deleter != nullptr) managed_->deleter(managed_);
  }

 private:
  Managed* managed_;
};

template <typename Managed>
Tensor Own(TensorInfo info, Managed* managed) {
  return Tensor(std::move(info), std::make_shared<Imported<Managed>>(managed));
}

template <typename Managed>
Managed* NewManaged(Tensor tensor) {
  struct Exported {
    Tensor tensor;
    Managed managed;
  };
  auto* exported = new Exported{std::move(tensor), Managed()};
  exported->managed.dl_tensor = exported->tensor.AsDLTensor();
  exported->managed.manager_ctx = exported;
  exported->managed.deleter = [](Managed* self) {
    delete static_cast<Exported*>(self->manager_ctx);
  };
  return &exported->managed;
}

}  // namespace

Tensor Tensor::Adopt(DLManagedTensorVersioned* managed) {
  return Own(Describe(*managed), managed);
}

Tensor Tensor::Adopt(DLManagedTensor* managed) {
  return Own(Describe(managed->dl_tensor), managed);
}

DLTensor Tensor::AsDLTensor() const {
  return {info_.data,
          info_.device,
          info_.rank(),
          info_.dtype.dlpack(),
          const_cast<int64_t*>(info_.shape.data()),
          const_cast<int64_t*>(info_.strides.data()),
          info_.handle_offset};
}

DLManagedTensorVersioned* Tensor::Export(bool copied) && {
  uint64_t flags = copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0;
  if (info_.access != Access::kWritable) flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
  if (info_.dtype.is_sub_byte()) {
    flags |= DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
  }
  auto* managed = NewManaged<DLManagedTensorVersioned>(std::move(*this));
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = flags;
  return managed;
}

DLManagedTensor* Tensor::ExportLegacy() && {
  if (info_.dtype.is_sub_byte()) {
    Throw(ErrorKind::kInvalidTensor, "a legacy capsule cannot say that ",
          info_.dtype.name(), " is held one value per byte");
  }
  return NewManaged<DLManagedTensor>(std::move(*this));
}

}  // namespace xla_bridge
