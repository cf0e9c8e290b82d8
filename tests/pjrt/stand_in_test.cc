// The C++ hand-offs on the stand-in plugin, posing as ROCm.

#include <doctest.h>

#include <array>
#include <string>

#include "plugin/dlpack/ledger.h"
#include "plugin/pjrt/executable.h"
#include "plugin/pjrt/hand_off.h"
#include "tests/pjrt/matrices.h"
#include "tests/plugin/kind_thrown.h"

extern "C" {
const PJRT_Api* GetPjrtApi();
bool StandInStart(const char* cpu_plugin, const char* platform,
                  const int* hardware_ids, int count);
const char* StandInTakeLog();
size_t StandInLiveErrors();
}

namespace xla_bridge::pjrt {
namespace {

bool Start() {
  constexpr std::array kHardwareIds{5, 2};
  return StandInStart(kCpuPlugin, "rocm", kHardwareIds.data(),
                      kHardwareIds.size());
}

ClientPtr NewClient() {
  static const bool started = Start();
  REQUIRE(started);
  return Client::Create(Plugin(GetPjrtApi()));
}

struct OnStandIn {
  ~OnStandIn() {
    CHECK(AwaitQueuedWork(std::chrono::seconds(10)));
    CHECK(StandInLiveErrors() == 0);
  }

  const ClientPtr client = NewClient();
};

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;
constexpr DLDevice kGpu5{kDLROCM, 5};
constexpr DLDevice kGpu2{kDLROCM, 2};

// The same elements, as the stand-in's device memory or back on the host.
Tensor Relocate(const Tensor& tensor, DLDevice device) {
  TensorInfo info = tensor.info();
  info.data = reinterpret_cast<std::byte*>(info.address() ^ kDeviceBit);
  info.device = device;
  return Tensor(info, tensor.owner());
}

bool Logged(const std::string& event) {
  return std::string(StandInTakeLog()).find(event) != std::string::npos;
}

TEST_CASE_FIXTURE(OnStandIn, "loan shakes hands both ways") {
  const Tensor tensor = Relocate(Ramp(), kGpu5);
  Buffer buffer = FromDLPack(client, tensor, kShare);
  CHECK(buffer.device().hardware_id == 5);
  CHECK(buffer.device().id == 0);
  const int64_t ready = client->Stream(buffer.device()).value_or(0);
  CHECK(ready != 0);
  CHECK(Logged(StrCat("view ", ready, " ", tensor.info().address())));
  const Exported loan = ToDLPack(buffer, kShare, {&AnyConsumer(), kGpu5, 77});
  CHECK(Logged("wait 77"));
  CHECK(loan.tensor.info().data == tensor.info().data);
  CHECK((loan.tensor.info().device == kGpu5));
}

TEST_CASE_FIXTURE(OnStandIn, "move out orders the consumer's stream") {
  Buffer buffer = FromDLPack(client, Ramp());
  ToDLPack(buffer, kMove, {&AnyConsumer(), std::nullopt, 78});
  CHECK(Logged("wait 78"));
  CHECK(buffer.IsDeleted());
}

TEST_CASE_FIXTURE(OnStandIn,
                  "use fences a loan that the plugin releases early") {
  std::weak_ptr<void> memory;
  std::shared_ptr<PJRT_Buffer> in_use;
  {
    const Tensor tensor = Relocate(Ramp(), kGpu5);
    memory = tensor.owner();
    in_use = FromDLPack(client, tensor).Use();
  }
  CHECK(!memory.expired());
  in_use.reset();
  CHECK(Expires(memory));
}

TEST_CASE_FIXTURE(OnStandIn,
                  "strided and misaligned device tensors are copied") {
  const Tensor matrix = Relocate(Ramp(), kGpu5);
  const Tensor columns(matrix.info().Window({0, 1}, {2, 2}), matrix.owner());
  CHECK(KindThrown([&] { FromDLPack(client, columns, kShare); }) ==
        ErrorKind::kCopyRequired);
  Buffer buffer = FromDLPack(client, columns);
  CHECK((buffer.device().location == kGpu5));
  CHECK(Values(buffer) == (Floats{1, 2, 4, 5}));

  const TensorInfo& info = matrix.info();
  const Tensor reversed(
      MakeInfo(info.data + 5 * sizeof(float), kGpu5, info.dtype, {3}, {-2}),
      matrix.owner());
  buffer = FromDLPack(client, reversed, {}, &client->DeviceAt(kGpu2));
  CHECK((buffer.device().location == kGpu2));
  CHECK(Values(buffer) == (Floats{5, 3, 1}));
}

TEST_CASE_FIXTURE(OnStandIn, "copies and transfers are finished and counted") {
  const auto transfers = [] {
    return GetStats().by_action[static_cast<size_t>(Action::kTransfer)].count;
  };
  const Tensor host = Ramp();
  const int64_t before = transfers();
  Buffer uploaded = FromDLPack(client, host);
  Buffer moved_over =
      FromDLPack(client, Relocate(host, kGpu5), {}, &client->DeviceAt(kGpu2));
  std::fill_n(host.info().data, host.info().nbytes(), std::byte{0});
  CHECK(transfers() == before + 2);
  CHECK(Values(uploaded) == kRamp);
  CHECK(Values(moved_over) == kRamp);

  const Exported copy = ToDLPack(moved_over, kCopy);
  CHECK(copy.is_copy);
  CHECK((copy.tensor.info().device == kGpu2));
  CHECK(copy.tensor.info().data != moved_over.Describe().data);
  CHECK(Values(Relocate(copy.tensor, kHost)) == kRamp);
}

TEST_CASE_FIXTURE(OnStandIn, "copy of another order is row-major") {
  const Executable reorder(client, R"(
    func.func @main(%x: tensor<2x3xf32>)
        -> (tensor<2x3xf32> {mhlo.layout_mode = "{0,1}"}) {
      return %x : tensor<2x3xf32>
    })");
  Buffer buffer = FromDLPack(client, Ramp());
  std::vector<Buffer> results = reorder.Run({&buffer});
  CHECK(ToDLPack(results[0]).tensor.info().strides == (Dims{1, 2}));
  const Exported copy = ToDLPack(results[0], kCopy);
  CHECK(copy.tensor.info().IsRowMajor());
  CHECK(Values(Relocate(copy.tensor, kHost)) == kRamp);
  CHECK(Values(results[0]) == kRamp);
}

}  // namespace
}  // namespace xla_bridge::pjrt
