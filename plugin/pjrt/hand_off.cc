#include "plugin/pjrt/hand_off.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "plugin/copy/allocation.h"
#include "plugin/copy/copy.h"
#include "plugin/dlpack/error.h"
#include "plugin/dlpack/ledger.h"
#include "plugin/dlpack/platform.h"

namespace xla_bridge::pjrt {
namespace {

// What the ledger calls a producer or a consumer.
constexpr std::string_view kOtherSide = "dlpack";

Plan PlanOrThrow(const TensorInfo& source, Reasons facts, const Destination& to,
                 const Request& request, std::string_view subject) {
  const Plan plan = MakePlan(source, facts, to, request);
  if (plan.action == Action::kRefuse)
    throw Refusal(plan, source, to, request, subject);
  return plan;
}

bool Fits(const TensorInfo& source, const Destination& to) {
  return MakePlan(source, 0, to, {}).action == Action::kShare;
}

bool IsOnLoan(const TensorInfo& info) {
  const std::vector<LedgerEntry> entries =
      LedgerSnapshot().Overlapping(info.Extent());
  return std::any_of(
      entries.begin(), entries.end(),
      [](const LedgerEntry& entry) { return entry.tenure == Tenure::kLoan; });
}

Tensor HostCopy(const TensorInfo& host) {
  Tensor copy = Allocate(host.dtype, host.shape);
  CopyInto(host, copy.info());
  return copy;
}

// Reads a device tensor with any strides and alignment, by viewing the bytes
// that it spans. Allocations are aligned, so rounding down stays inside its
// own.
Tensor StageSpan(const std::shared_ptr<Client>& client, const Device& home,
                 const Tensor& tensor) {
  const TensorInfo& info = tensor.info();
  ByteRange span = info.Extent();
  span.begin &= ~static_cast<uintptr_t>(
      FindPlatform(home.location.device_type)->alignment - 1);
  const Tensor bytes(
      MakeInfo(reinterpret_cast<void*>(span.begin), info.device,
               DType::FromName("uint8"), {static_cast<int64_t>(span.size())}),
      tensor.owner());
  const Tensor host =
      Buffer::Adopt(client, home, bytes, Tenure::kLoan).Stage().Await();
  return Tensor(MakeInfo(host.info().data + (info.address() - span.begin),
                         kHost, info.dtype, info.shape, info.strides),
                host.owner());
}

Buffer CopyIn(const std::shared_ptr<Client>& client, const Device& to,
              const Tensor& tensor) {
  const TensorInfo& info = tensor.info();
  if (info.size() == 0) return Buffer::Adopt(client, to, tensor, Tenure::kCopy);
  if (HostCanRead(info.device))
    return Buffer::Upload(client, to, info, info.dtype);

  const Device& home = client->Place(info.device);
  if (!CanAddress(home.location, info.device) || !client->Imports(home)) {
    Throw(ErrorKind::kDevice, "Neither the host nor the ",
          client->platform_name(), " client can read a tensor on ",
          DeviceName(info.device), ". Copy it to the host first.");
  }
  if (!Fits(info, {client->capabilities(), home.location})) {
    return Buffer::Upload(client, to, StageSpan(client, home, tensor).info(),
                          info.dtype);
  }
  Buffer copy = Buffer::Adopt(client, home, tensor, Tenure::kLoan).CopyTo(to);
  copy.Await();  // The caller may overwrite the source at once.
  return copy;
}

Tensor CopyOut(const Buffer& buffer, const TensorInfo& info, DLDevice device) {
  if (!HostCanRead(device)) {
    const Buffer copy =
        info.IsRowMajor()
            ? buffer.CopyTo(buffer.device())
            : Buffer::Upload(buffer.client(), buffer.device(),
                             buffer.Stage().Await().info(), info.dtype);
    return copy.LendForGood();
  }
  if (buffer.CanLend() && HostCanRead(info.device))
    return HostCopy(buffer.Lend().info());
  Tensor staged = buffer.Stage().Await();
  return staged.info().IsRowMajor() ? std::move(staged)
                                    : HostCopy(staged.info());
}

}  // namespace

Buffer FromDLPack(const std::shared_ptr<Client>& client, const Tensor& tensor,
                  const Request& request, const Device* device) {
  const TensorInfo& info = tensor.info();
  const Device& target = device != nullptr ? client->DeviceOf(device->raw)
                                           : client->Place(info.device);
  const Destination to{client->capabilities(), target.location, false,
                       client->Imports(target)};
  Reasons facts = Scan(info, FactsToScan(info, to, request));
  if (request.donate && info.size() > 0 &&
      (info.access == Access::kImmutable || IsOnLoan(info))) {
    facts |= kAliased;
  }
  const Plan plan = PlanOrThrow(info, facts, to, request, "the tensor");
  const Tenure tenure = request.donate ? Tenure::kMove : Tenure::kLoan;
  Buffer buffer =
      plan.action == Action::kShare
          ? Buffer::Adopt(client, target,
                          EnterInLedger(tensor.View(), tenure, kOtherSide,
                                        to.capabilities.name),
                          tenure)
          : CopyIn(client, target, tensor);
  CountHandOffs(plan.action, {1, info.nbytes()});
  return buffer;
}

const Capabilities& AnyConsumer() {
  static const auto* const capabilities = [] {
    auto* any = new Capabilities;
    any->name = "a DLPack consumer";
    any->layouts = Layouts::kNonNegative;
    any->dtypes.set();
    any->honors_read_only = true;
    return any;
  }();
  return *capabilities;
}

DLDevice ExportDevice(const Buffer& buffer) {
  const DLDevice location = buffer.Location();
  return location.device_type == kDLCPU || !buffer.CanLend() ? kHost : location;
}

Exported ToDLPack(Buffer& buffer, const Request& request,
                  const Consumer& consumer) {
  const DLDevice own = ExportDevice(buffer);
  const Destination to{*consumer.capabilities, consumer.device.value_or(own)};
  if (!(to.device == own || to.device == kHost)) {
    Throw(ErrorKind::kDevice, "This buffer can be exported on ",
          DeviceName(own), " or on the host, but not on ",
          DeviceName(to.device), ".");
  }
  CheckStream(to.device, consumer.stream);
  const TensorInfo info = buffer.Describe();
  Reasons facts = buffer.CanLend() ? Reasons{0} : kNoExport;
  if (request.donate && info.size() > 0 && !buffer.IsExclusive())
    facts |= kAliased;
  const Plan plan = PlanOrThrow(info, facts, to, request, "the buffer");

  const bool shares = plan.action == Action::kShare;
  Tensor tensor = !shares          ? CopyOut(buffer, info, to.device)
                  : request.donate ? buffer.LendForGood(consumer.stream)
                                   : buffer.Lend(consumer.stream);
  if (shares) {
    tensor.set_device(to.device);
    tensor = EnterInLedger(std::move(tensor),
                           request.donate ? Tenure::kMove : Tenure::kLoan,
                           buffer.client()->capabilities().name, kOtherSide);
  }
  CountHandOffs(plan.action, {1, info.nbytes()});
  if (request.donate) buffer.Delete();
  return {std::move(tensor), !shares};
}

}  // namespace xla_bridge::pjrt
