// A C++ program with no Python in it, on XLA's real CPU plugin.

#include <doctest.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "plugin/dlpack/ledger.h"
#include "plugin/pjrt/executable.h"
#include "plugin/pjrt/hand_off.h"
#include "tests/pjrt/matrices.h"
#include "tests/plugin/kind_thrown.h"

namespace xla_bridge::pjrt {
namespace {

struct OnCpu {
  OnCpu() {
    CHECK(client->platform_name() == "cpu");
    REQUIRE(client->devices().size() == 2);
  }
  // The plugin crashes if the process exits in the middle of a run.
  ~OnCpu() { CHECK(AwaitQueuedWork(std::chrono::seconds(10))); }

  const Plugin plugin = Plugin::Load(kCpuPlugin);
  const ClientPtr client =
      Client::Create(plugin, {{"cpu_device_count", int64_t{2}}});
  const Executable twice{client, kDouble};
};

TEST_CASE_FIXTURE(OnCpu, "loan shares both ways and ends with its last view") {
  std::weak_ptr<void> memory;
  DLManagedTensorVersioned* capsule = nullptr;
  {
    const Tensor tensor = Ramp();
    memory = tensor.owner();
    Buffer buffer = FromDLPack(client, tensor, kShare, &client->devices()[1]);
    CHECK(buffer.device().hardware_id == 1);
    capsule = ToDLPack(buffer, kShare).Release();
    CHECK(capsule->dl_tensor.data == tensor.info().data);
    CHECK((capsule->dl_tensor.device == kHost));
    CHECK(capsule->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
    CHECK(GetStats().live_loans == 2);
  }
  CHECK(!memory.expired());
  CHECK(Values(Tensor::Adopt(capsule)) == kRamp);
  CHECK(Expires(memory));
  CHECK(GetStats().live_loans == 0);
}

TEST_CASE_FIXTURE(OnCpu, "strided tensor is copied or refused") {
  const Tensor matrix = Ramp();
  const Tensor columns(matrix.info().Window({0, 1}, {2, 2}), matrix.owner());
  CHECK(KindThrown([&] { FromDLPack(client, columns, kShare); }) ==
        ErrorKind::kCopyRequired);
  CHECK(KindThrown([&] {
          Buffer::Adopt(client, client->devices()[0], columns,
                        Ownership::kLoan);
        }) == ErrorKind::kCopyRequired);
  Buffer buffer = FromDLPack(client, columns);
  CHECK(Values(buffer) == (Floats{1, 2, 4, 5}));
}

TEST_CASE_FIXTURE(OnCpu, "copies are independent") {
  const Tensor tensor = Ramp();
  Buffer buffer = FromDLPack(client, tensor, kCopy);
  std::fill_n(tensor.info().data, tensor.info().nbytes(), std::byte{0});
  const Exported copy = ToDLPack(buffer, kCopy);
  CHECK(copy.is_copy);
  CHECK(copy.tensor.info().access == Access::kWritable);
  CHECK(copy.tensor.info().data != buffer.Describe().data);
  CHECK(Values(copy.tensor) == kRamp);

  Buffer other = buffer.CopyTo(client->devices()[1], "pinned_host");
  buffer.Delete();
  CHECK(other.device().id == 1);
  CHECK(other.memory()->kind == "pinned_host");
  CHECK(Values(other) == kRamp);
}

TEST_CASE_FIXTURE(OnCpu, "moved memory is updated in place") {
  const Tensor tensor = Ramp();
  Buffer buffer = FromDLPack(client, tensor, kMove);
  std::vector<Buffer> results = twice.Run({&buffer});
  CHECK(buffer.IsDeleted());
  const Exported back = ToDLPack(results[0], kMove);
  CHECK(results[0].IsDeleted());
  CHECK(back.tensor.info().data == tensor.info().data);
  CHECK(back.tensor.info().access == Access::kWritable);
  CHECK(Values(tensor) == kDoubled);
}

// Were each owner to wrap the last, dropping them would overflow the stack.
TEST_CASE_FIXTURE(OnCpu, "round trips keep no chain of owners") {
  Tensor tensor = Ramp();
  for (int i = 0; i < 20; ++i) {
    const std::weak_ptr<void> before = tensor.owner();
    Buffer buffer = FromDLPack(client, tensor, kMove);
    tensor = ToDLPack(buffer, kMove).tensor;
    CHECK((i == 0 || Expires(before)));
  }
  CHECK(Values(tensor) == kRamp);
}

TEST_CASE_FIXTURE(OnCpu, "loans are never written") {
  const Tensor tensor = Ramp();
  Buffer view = FromDLPack(client, tensor);
  CHECK(KindThrown([&] { ToDLPack(view, kMove); }) == ErrorKind::kCopyRequired);
  CHECK(KindThrown([&] { FromDLPack(client, tensor, kMove); }) ==
        ErrorKind::kCopyRequired);
  CHECK(Values(twice.Run({&view})[0]) == kDoubled);
  CHECK(Values(tensor) == kRamp);

  Buffer own = FromDLPack(client, tensor, kCopy);
  bool refused = false;
  try {
    const Exported loan = ToDLPack(own);
    twice.Run({&own});
  } catch (const OnLoanError&) {
    refused = true;
  }
  CHECK(refused);
  CHECK(Values(twice.Run({&own})[0]) == kDoubled);
}

// As other code would make one, through the C API alone.
PJRT_Buffer* MakeRawBuffer(const Client& client) {
  const std::array<int64_t, 2> dims{2, 3};
  c_api::Client_BufferFromHostBuffer args{
      {}, client.raw(), kRamp.data(), /*F32*/ 11, dims.data(), dims.size()};
  args.device = client.devices()[1].raw;
  args = client.plugin().Call(args);
  Event(client.plugin(), args.done_with_host_buffer).Await();
  return args.buffer;
}

TEST_CASE_FIXTURE(OnCpu, "other code's buffer is lent but never taken") {
  const ClientPtr guest =
      Client::Wrap(Plugin(client->plugin().api()), client->raw(), client);
  PJRT_Buffer* raw = MakeRawBuffer(*client);
  auto keeper = std::make_shared<int>();
  const std::weak_ptr<int> needed = keeper;
  {
    Buffer wrapped = Buffer::Wrap(guest, raw, std::move(keeper));
    CHECK(wrapped.device().id == 1);
    CHECK(wrapped.shape() == (Dims{2, 3}));
    CHECK(wrapped.Use().get() == raw);
    CHECK(KindThrown([&] { ToDLPack(wrapped, kMove); }) ==
          ErrorKind::kCopyRequired);
    const Exported loan = ToDLPack(wrapped, kShare);
    wrapped.Delete();
    CHECK(!needed.expired());
    CHECK(Values(loan.tensor) == kRamp);
  }
  CHECK(Expires(needed));

  Buffer donated = Buffer::Wrap(guest, raw, nullptr);
  CHECK(Values(Executable(guest, kDouble).Run({&donated})[0]) == kDoubled);
  Buffer owned = Buffer::Own(guest, raw);
  CHECK(Values(owned) == kRamp);
  CHECK(owned.IsExclusive());
}

TEST_CASE_FIXTURE(OnCpu, "bad arguments are errors") {
  const Tensor ramp = Ramp();
  const Tensor tall(
      MakeInfo(ramp.info().data, kHost, ramp.info().dtype, {3, 2}),
      ramp.owner());
  Buffer buffer = FromDLPack(client, tall);
  CHECK(KindThrown([&] { twice.Run({&buffer}); }) == ErrorKind::kInvalidTensor);
  CHECK(KindThrown([&] {
          ToDLPack(buffer, {}, {&AnyConsumer(), DLDevice{kDLROCM, 0}});
        }) == ErrorKind::kDevice);
  buffer.Delete();
  CHECK(KindThrown([&] { ToDLPack(buffer); }) == ErrorKind::kInvalidTensor);

  TensorInfo elsewhere = ramp.info();
  elsewhere.device = {kDLROCM, 0};
  CHECK(KindThrown([&] { FromDLPack(client, Tensor(elsewhere, nullptr)); }) ==
        ErrorKind::kDevice);
}

TEST_CASE_FIXTURE(OnCpu, "capsule keeps its client alive") {
  ClientPtr maker = Client::Create(plugin);
  const std::weak_ptr<Client> watch = maker;
  {
    Buffer buffer = FromDLPack(maker, Ramp(), kCopy);
    const Exported loan = ToDLPack(buffer);
    buffer = FromDLPack(Client::Create(plugin), Ramp());
    maker.reset();
    CHECK(!watch.expired());
    CHECK(Values(loan.tensor) == kRamp);
  }
  CHECK(Expires(watch));
}

}  // namespace
}  // namespace xla_bridge::pjrt
