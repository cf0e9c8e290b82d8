#ifndef PLUGIN_DLPACK_TENSOR_H_
#define PLUGIN_DLPACK_TENSOR_H_

#include <dlpack/dlpack.h>

#include <memory>
#include <utility>

#include "plugin/dlpack/tensor_info.h"

namespace xla_bridge {

// Keeps memory alive. Its destructor runs once, on whichever thread drops the
// last view.
using Owner = std::shared_ptr<void>;

// A valid tensor and the owner of its memory.
class Tensor {
 public:
  Tensor(TensorInfo info, Owner owner)
      : info_(std::move(info)), owner_(std::move(owner)) {}

  // Takes ownership of `managed` only on success, so a refused tensor stays
  // usable. Its deleter may be null.
  static Tensor Adopt(DLManagedTensorVersioned* managed);
  static Tensor Adopt(DLManagedTensor* managed);

  Tensor(Tensor&&) = default;
  Tensor& operator=(Tensor&&) = default;
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  const TensorInfo& info() const { return info_; }
  const Owner& owner() const { return owner_; }

  // Another view of the same memory.
  Tensor View() const { return Tensor(info_, owner_); }

  void set_device(DLDevice device) { info_.device = device; }
  void set_access(Access access) { info_.access = access; }
  void set_owner(Owner owner) { owner_ = std::move(owner); }

  // Valid until this tensor is destroyed.
  DLTensor AsDLTensor() const;

  // The caller must call the result's deleter, once. ExportLegacy throws
  // kInvalidTensor for a dtype that only a flag can describe.
  DLManagedTensorVersioned* Export(bool copied = false) &&;
  DLManagedTensor* ExportLegacy() &&;

 private:
  TensorInfo info_;
  Owner owner_;
};

}  // namespace xla_bridge

#endif  // PLUGIN_DLPACK_TENSOR_H_
