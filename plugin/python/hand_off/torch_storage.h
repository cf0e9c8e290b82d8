// What keeps a torch tensor's memory in place, and who else can reach it.
//
// A capsule from torch holds the tensor, whose storage `set_` or `.data =` can
// replace. So a loan holds the storage. On the host it also takes over the
// allocation, which `resize_` and `share_memory_` would free under a borrower.

#ifndef PLUGIN_PYTHON_HAND_OFF_TORCH_STORAGE_H_
#define PLUGIN_PYTHON_HAND_OFF_TORCH_STORAGE_H_

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>

#include "plugin/dlpack/tensor.h"

namespace xla_bridge {

// What xla-bridge remembers of a storage. It is kept among the storage's own
// attributes, which torch preserves for as long as any tensor uses it.
struct StorageRecord {
  // It cannot be resized, and yet is known to be torch's alone. Any other such
  // storage views foreign memory, as one from `torch.from_numpy` does.
  bool is_exclusive = false;
  // It views a buffer that XLA has lent for one callback.
  bool is_transient = false;
  // On a GPU, the borrower of a dropped loan may still be reading it.
  bool was_lent = false;

  struct Allocation;
  std::shared_ptr<Allocation> allocation;  // See TorchStorages::Lend.

  // Null if `storage` has no record.
  static StorageRecord* Find(nanobind::handle storage);
  static StorageRecord& Of(nanobind::handle storage);
};

class TorchStorages {
 public:
  // See `xla_bridge/frameworks/torch/support.py` for what `support` has.
  explicit TorchStorages(nanobind::handle support);

  static nanobind::object StorageOf(nanobind::handle tensor);
  static ByteRange BytesOf(nanobind::handle storage);

  // Whether no other framework is known to own or view the memory.
  static bool IsTorchsAlone(nanobind::handle storage);

  // Whether nothing else reaches the memory; when in doubt, something does. The
  // caller must hold `storage` exactly once.
  bool IsSoleOwner(nanobind::handle tensor, nanobind::handle storage) const;

  // Returns the owner for a loan of the host memory `bytes` of `storage`.
  //
  // A second storage that views the same bytes swaps places with it until its
  // last loan ends. So the program's tensors then have a view that cannot be
  // resized, and whatever replaces that frees nothing.
  Owner Lend(nanobind::handle tensor, nanobind::handle storage,
             ByteRange bytes) const;

  // Calls `on_gone` when `tensor` dies, if nothing but one loan then holds its
  // storage. It errs towards not calling: an alias that is no view of `tensor`,
  // as `detach` makes, cannot be followed. Dropping the result ends the watch.
  Owner Watch(nanobind::handle tensor, nanobind::handle storage,
              std::function<void()> on_gone) const;

  static void Bind(nanobind::module_& m);

 private:
  // Those from C++ and from Python to a storage, and then to a tensor.
  using References = std::array<int64_t, 4>;
  struct Watcher;

  int64_t UsesOf(nanobind::handle implementation) const;
  References Count(nanobind::handle storage, nanobind::handle tensor) const;
  nanobind::object NewWatcher(nanobind::handle tensor,
                              nanobind::handle storage) const;
  void Calibrate(nanobind::handle make_tensor);

  nanobind::object storage_use_count_;  // These three may be None.
  nanobind::object view_of_;
  nanobind::object cpu_;
  nanobind::object support_;
  References of_sole_owner_{};
  // When a tensor with no other view dies, if it is its own base or else a
  // view.
  std::array<References, 2> of_temporary_{};
};

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_HAND_OFF_TORCH_STORAGE_H_
