#include "plugin/pjrt/handle.h"

#include "plugin/dlpack/error.h"

namespace xla_bridge::pjrt {

void ThrowDeleted() {
  Throw(ErrorKind::kInvalidTensor, "the buffer has been deleted or donated");
}

void Backing::AddReaders(int count) {
  const std::lock_guard lock(mutex_);
  readers_ += count;
  if (readers_ == 0) no_readers_.notify_all();
}

void Backing::AwaitReaders() {
  std::unique_lock lock(mutex_);
  no_readers_.wait(lock, [this] { return readers_ == 0; });
}

std::shared_ptr<Handle> Handle::Own(std::shared_ptr<Client> client,
                                    PJRT_Buffer* raw,
                                    std::shared_ptr<Backing> backing) {
  Owner keeper(raw, Destroyer<c_api::Buffer_Destroy>{client->plugin()});
  if (!backing) backing = std::make_shared<Backing>();
  return std::make_shared<Handle>(std::move(client), std::move(backing), raw,
                                  std::move(keeper));
}

const Placement& Handle::Locate(const Device& device, size_t rank) {
  const std::lock_guard lock(mutex_);
  if (placement_) return *placement_;
  Placement placement{nullptr, LayoutOf(plugin(), raw_, rank)};
  if (const auto found =
          plugin().CallIfImplemented(c_api::Buffer_Memory{{}, raw_})) {
    for (const Memory& memory : device.memories) {
      if (memory.raw == found->memory) placement.memory = &memory;
    }
  }
  return placement_.emplace(std::move(placement));
}

Event Handle::Ready() const {
  return Event(plugin(), Call(c_api::Buffer_ReadyEvent{{}, raw_}).event);
}

Owner Handle::BeginRead() const {
  struct Read {
    Read(std::shared_ptr<Client> client, std::shared_ptr<Backing> backing)
        : client(std::move(client)), backing(std::move(backing)) {
      this->backing->AddReaders(1);
    }
    ~Read() { backing->AddReaders(-1); }

    const std::shared_ptr<Client> client;
    const std::shared_ptr<Backing> backing;
  };
  return std::make_shared<Read>(client_, backing_);
}

Owner Handle::BeginLoan() {
  struct Loan {
    ~Loan() {
      if (!handle) return;
      const std::lock_guard lock(handle->mutex_);
      handle->plugin().CallOrReport(
          c_api::Buffer_DecreaseExternalReferenceCount{{}, handle->raw_});
      --handle->loans_;
    }

    std::shared_ptr<Handle> handle;
  };
  auto loan = std::make_shared<Loan>();
  const std::shared_lock open(gate_);
  if (donated_) ThrowDeleted();
  const std::lock_guard lock(mutex_);
  plugin().Call(c_api::Buffer_IncreaseExternalReferenceCount{{}, raw_});
  ++loans_;
  loan->handle = shared_from_this();
  return loan;
}

bool Handle::IsOnLoan() {
  const std::lock_guard lock(mutex_);
  return loans_ > 0;
}

Handle::Donation Handle::BeginDonation() {
  const std::lock_guard closed(gate_);
  if (IsOnLoan()) return Donation::kOnLoan;
  return std::exchange(donated_, true) ? Donation::kAlreadyDonated
                                       : Donation::kBegun;
}

void Handle::CancelDonation() {
  const std::lock_guard closed(gate_);
  donated_ = false;
}

}  // namespace xla_bridge::pjrt
