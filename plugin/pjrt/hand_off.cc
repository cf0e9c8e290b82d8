#include "plugin/pjrt/hand_off.h"

#include <string_view>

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
      Buffer::Adopt(client, home, bytes, Ownership::kLoan).Stage().Await();
  return Tensor(MakeInfo(host.info().data + (info.address() - span.begin),
                         kHost, info.dtype, info.shape, info.strides),
                host.owner());
}

// Carries out a plan that does not share.
Buffer CopyIn(const std::shared_ptr<Client>& client, const Device& to,
              const Tensor& tensor, const Plan& plan) {
  const TensorInfo& info = tensor.info();
  if (info.size() == 0)
    return Buffer::Adopt(client, to, tensor, Ownership::kCopy);
  switch (plan.method) {
    case Method::kCopyByTarget: {
      const Device& home = client->Place(info.device);
      Buffer copy =
          Buffer::Adopt(client, home, tensor, Ownership::kLoan).CopyTo(to);
      copy.Await();  // The caller may overwrite the source at once.
      return copy;
    }
    case Method::kCopyBySource:
    case Method::kCopyByBoth: {
      // A bare tensor has no framework, and PJRT cannot reorder on a device.
      const Tensor host = StageSpan(client, client->Place(info.device), tensor);
      return Buffer::Upload(client, to, host.info(), info.dtype);
    }
    default:
      if (!plan.is_staged) return Buffer::Upload(client, to, info, info.dtype);
      Throw(ErrorKind::kDevice, "Neither the host nor the ",
            client->platform_name(), " client can read a tensor on ",
            DeviceName(info.device), ". Copy it to the host first.");
  }
}

Tensor CopyOut(const Buffer& buffer, const TensorInfo& info, const Plan& plan) {
  if (plan.method == Method::kCopyBySource) {
    const Buffer copy =
        info.IsRowMajor()
            ? buffer.CopyTo(buffer.device())
            : Buffer::Upload(buffer.client(), buffer.device(),
                             buffer.Stage().Await().info(), info.dtype);
    return copy.LendForGood();
  }
  if (!plan.is_staged) return HostCopy(buffer.Lend().info());
  Tensor staged = buffer.Stage().Await();
  return staged.info().IsRowMajor() ? std::move(staged)
                                    : HostCopy(staged.info());
}

// Whether `client` can view accelerator memory where it lies.
bool ImportsInPlace(const Client& client, DLDevice memory) {
  if (HostCanRead(memory)) return false;
  const Device& home = client.Place(memory);
  return CanAddress(home.location, memory) && client.Imports(home);
}

}  // namespace

Buffer FromDLPack(const std::shared_ptr<Client>& client, const Tensor& tensor,
                  const Request& request, const Device* device) {
  const TensorInfo& info = tensor.info();
  const Device& target = device != nullptr ? client->DeviceOf(device->raw)
                                           : client->Place(info.device);
  const Destination to{client->capabilities(), target.location, false,
                       client->Imports(target),
                       ImportsInPlace(*client, info.device)};
  Reasons facts = Scan(info, FactsToScan(info, to, request));
  if (request.donate && info.size() > 0 &&
      (info.access == Access::kImmutable || IsOnLoan(info.Extent()))) {
    facts |= kAliased;
  }
  const Plan plan = PlanOrThrow(info, facts, to, request, "the tensor");
  const Ownership ownership =
      request.donate ? Ownership::kMove : Ownership::kLoan;
  Buffer buffer =
      plan.action == Action::kShare
          ? Buffer::Adopt(client, target,
                          EnterInLedger(tensor.View(), ownership, kOtherSide,
                                        to.capabilities.name),
                          ownership)
          : CopyIn(client, target, tensor, plan);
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
  Capabilities capabilities = *consumer.capabilities;
  capabilities.has_allocator = false;  // A consumer only adopts.
  const Destination to{capabilities, consumer.device.value_or(own)};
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
  Tensor tensor = !shares          ? CopyOut(buffer, info, plan)
                  : request.donate ? buffer.LendForGood(consumer.stream)
                                   : buffer.Lend(consumer.stream);
  if (shares) {
    tensor.set_device(to.device);
    tensor = EnterInLedger(std::move(tensor),
                           request.donate ? Ownership::kMove : Ownership::kLoan,
                           buffer.client()->capabilities().name, kOtherSide);
  }
  CountHandOffs(plan.action, {1, info.nbytes()});
  if (request.donate) buffer.Delete();
  return {std::move(tensor), !shares};
}

}  // namespace xla_bridge::pjrt
