// What a Buffer, its loans and its queued work share. Private to this library.

#ifndef PLUGIN_PJRT_HANDLE_H_
#define PLUGIN_PJRT_HANDLE_H_

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <utility>

#include "plugin/dlpack/tensor.h"
#include "plugin/pjrt/client.h"
#include "plugin/pjrt/event.h"
#include "plugin/pjrt/layout.h"

namespace xla_bridge::pjrt {

[[noreturn]] void ThrowDeleted();

// The memory behind a buffer. A donation passes it on to the result.
class Backing {
 public:
  Backing() = default;  // The plugin's own.

  // `lent_as` is empty if the memory is ours to overwrite.
  Backing(Owner foreign, ByteRange bytes, std::optional<Access> lent_as)
      : foreign_(std::move(foreign)), bytes_(bytes), lent_as_(lent_as) {}

  const Owner& foreign() const { return foreign_; }
  ByteRange foreign_bytes() const { return bytes_; }
  bool is_borrowed() const { return lent_as_.has_value(); }

  // The most that a loan of it allows.
  Access access() const {
    return lent_as_ == Access::kReadOnly ? Access::kReadOnly
                                         : Access::kImmutable;
  }

  void AddReaders(int count);
  void AwaitReaders();

 private:
  const Owner foreign_;
  const ByteRange bytes_{};
  const std::optional<Access> lent_as_;
  std::mutex mutex_;
  std::condition_variable no_readers_;
  int readers_ = 0;
};

// Where and how a buffer's elements lie.
struct Placement {
  const Memory* memory;  // Null if the plugin does not say.
  std::optional<Layout> layout;
};

// A PJRT_Buffer. Its external references die with it, so each loan holds this.
class Handle : public std::enable_shared_from_this<Handle> {
 public:
  // `keeper` keeps `raw` alive.
  Handle(std::shared_ptr<Client> client, std::shared_ptr<Backing> backing,
         PJRT_Buffer* raw, Owner keeper)
      : client_(std::move(client)),
        backing_(std::move(backing)),
        raw_(raw),
        keeper_(std::move(keeper)) {}

  // Takes ownership of `raw`, also on failure.
  static std::shared_ptr<Handle> Own(
      std::shared_ptr<Client> client, PJRT_Buffer* raw,
      std::shared_ptr<Backing> backing = nullptr);

  const Plugin& plugin() const { return client_->plugin(); }
  const std::shared_ptr<Backing>& backing() const { return backing_; }
  PJRT_Buffer* raw() const { return raw_; }

  const Placement& Locate(const Device& device, size_t rank);

  // Makes a call that needs the buffer's contents. A donation on another thread
  // either waits for the call, or makes it throw as for a deleted buffer.
  template <typename Args>
  Args Call(Args args) const {
    const std::shared_lock lock(gate_);
    if (donated_) ThrowDeleted();
    return plugin().Call(args);
  }

  Event Ready() const;

  // Held by work that reads the buffer, from before it is queued until it ends.
  // A GPU client lets go of a view as soon as its buffer is destroyed, with
  // kernels still queued; this keeps the memory, and is the fence of a loan.
  Owner BeginRead() const;

  // Holds an external reference.
  Owner BeginLoan();
  bool IsOnLoan();

  // Rules out calls and loans until CancelDonation. Anything but kBegun changes
  // nothing.
  enum class Donation : uint8_t { kBegun, kOnLoan, kAlreadyDonated };
  Donation BeginDonation();
  void CancelDonation();

 private:
  // Destroyed from the bottom up: the buffer, then its memory, then its client.
  const std::shared_ptr<Client> client_;
  const std::shared_ptr<Backing> backing_;
  PJRT_Buffer* const raw_;
  const Owner keeper_;

  mutable std::shared_mutex gate_;  // Taken before `mutex_`.
  bool donated_ = false;

  // Also guards the count of external references, which a plugin does not.
  std::mutex mutex_;
  int loans_ = 0;
  std::optional<Placement> placement_;
};

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_HANDLE_H_
