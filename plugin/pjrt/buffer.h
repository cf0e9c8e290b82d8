// A PJRT buffer, and the acts that a plan is carried out with. hand_off.h has
// the calls that make the plan as well.

#ifndef PLUGIN_PJRT_BUFFER_H_
#define PLUGIN_PJRT_BUFFER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "plugin/dlpack/ledger.h"
#include "plugin/dlpack/planner.h"
#include "plugin/dlpack/tensor.h"
#include "plugin/pjrt/client.h"
#include "plugin/pjrt/event.h"

namespace xla_bridge::pjrt {

class Handle;

// A copy on its way to the host. It is safe to drop one that has not arrived.
class Staging {
 public:
  Staging(Tensor host, Event arrived)
      : host_(std::move(host)), arrived_(std::move(arrived)) {}

  // The result is dense, with its dimensions in the buffer's order.
  Tensor Await() const;

 private:
  Tensor host_;
  Event arrived_;
};

// An array on one device. Thread-safe. Once it is deleted or donated, whatever
// needs its elements throws kInvalidTensor; a failed call throws PluginError.
class Buffer {
 public:
  // Takes ownership of `raw`, a buffer of `client`, only on success.
  static Buffer Own(const std::shared_ptr<Client>& client, PJRT_Buffer* raw);

  // For a buffer of `client` that other code owns. It is never written, donated
  // or destroyed here. Its owner may delete it, which loans survive, but must
  // not destroy it until `keeper` has been dropped.
  static Buffer Wrap(const std::shared_ptr<Client>& client, PJRT_Buffer* raw,
                     Owner keeper);

  // Returns a view of `tensor`, which must fit the client's capabilities, and
  // be ready on the client's stream if there is one. Unless `ownership` is a
  // loan, an executable may overwrite the memory.
  static Buffer Adopt(const std::shared_ptr<Client>& client,
                      const Device& device, const Tensor& tensor,
                      Ownership ownership);

  // Returns a finished copy of a host tensor with any strides, as `dtype`: its
  // own or its narrowed one.
  static Buffer Upload(const std::shared_ptr<Client>& client,
                       const Device& device, const TensorInfo& host,
                       DType dtype);

  Buffer(Buffer&&) = default;
  Buffer& operator=(Buffer&&) = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  const std::shared_ptr<Client>& client() const { return client_; }
  const Device& device() const { return *device_; }
  DType dtype() const { return dtype_; }
  const Dims& shape() const { return shape_; }

  // Null if the plugin does not say.
  const Memory* memory() const;

  // For work that the caller queues itself. It must hold the result until that
  // work has ended, and not donate or destroy the buffer.
  std::shared_ptr<PJRT_Buffer> Use() const;

  // Lets go of the memory, which lives on while a loan or queued work needs it.
  void Delete();
  bool IsDeleted() const;

  // Returns a buffer that takes this one's place, and leaves this one deleted.
  Buffer Take();

  // Blocks until its values exist, and throws if computing them failed.
  void Await() const;

  // Whether nothing else is known to reach its memory: it is not out on loan,
  // and not a view of a loan.
  bool IsExclusive() const;

  // Where its memory is, as DLPack names it.
  DLDevice Location() const;

  // False for memory that is tiled, packed, or unaddressable by other code.
  bool CanLend() const;

  // The address is null unless CanLend. Waits for a buffer in host memory.
  TensorInfo Describe() const;

  // Returns its memory, ready for work on `stream`, or for any work if that is
  // empty. -1 skips the wait. The tensor keeps the buffer and its client alive.
  Tensor Lend(std::optional<int64_t> stream = std::nullopt) const;

  // As Lend, for an exclusive buffer that the caller deletes next. The tensor
  // is writable, so the host also waits for queued work that reads the buffer:
  // PJRT can order a stream only after the work that wrote it.
  Tensor LendForGood(std::optional<int64_t> stream = std::nullopt) const;

  // These start a copy and do not wait. An empty `memory_kind` is the default.
  Staging Stage() const;
  Buffer CopyTo(const Device& device, std::string_view memory_kind = {}) const;

 private:
  friend class Executable;

  Buffer(std::shared_ptr<Client> client, const Device& device, DType dtype,
         Dims shape, std::shared_ptr<Handle> handle);

  // A deleted buffer with the device, dtype and shape of `raw`.
  static Buffer Inspect(const std::shared_ptr<Client>& client,
                        PJRT_Buffer* raw);

  // The result outlasts a Delete on another thread. TryPin's may be null.
  std::shared_ptr<Handle> TryPin() const;
  std::shared_ptr<Handle> Pin() const;

  std::shared_ptr<Client> client_;
  const Device* device_;
  DType dtype_;
  Dims shape_;
  std::shared_ptr<Handle> handle_;  // Accessed atomically. Null once deleted.
};

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_BUFFER_H_
