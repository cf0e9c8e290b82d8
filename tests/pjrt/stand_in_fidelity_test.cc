// The stand-in does what XLA's GPU client does, as standin.h lists it. These
// tests call the C API directly, since the library avoids each of these cases.

#include <doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <set>
#include <string>
#include <string_view>

#include "plugin/pjrt/element_type.h"
#include "plugin/pjrt/layout.h"
#include "tests/pjrt/matrices.h"

extern "C" {
const PJRT_Api* GetPjrtApi();
bool StandInStart(const char* cpu_plugin, const char* platform,
                  const int* hardware_ids, int count);
}

namespace xla_bridge::pjrt {
namespace {

bool Start() {
  constexpr std::array kHardwareIds{5};
  return StandInStart(kCpuPlugin, "rocm", kHardwareIds.data(),
                      kHardwareIds.size());
}

ClientPtr NewClient() {
  static const bool started = Start();
  REQUIRE(started);
  return Client::Create(Plugin(GetPjrtApi()));
}

struct OnStandIn {
  ~OnStandIn() { CHECK(AwaitQueuedWork(std::chrono::seconds(10))); }

  const ClientPtr client = NewClient();
};

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;

enum class ViewKind : uint8_t {
  kOfDeviceMemory,
  kOfPinnedMemory,
  kWithNoLayout
};

// Adds one to `releases` when the plugin lets go of the memory.
Buffer ViewOf(const ClientPtr& client, const Tensor& tensor, ViewKind kind,
              int& releases) {
  const TensorInfo& info = tensor.info();
  const Device& device = client->devices().front();
  const Dims order = RowMajorOrder(info.shape.size());
  c_api::Buffer_MemoryLayout layout = UntiledLayout(order);
  c_api::Client_CreateViewOfDeviceBuffer args{
      {},
      client->raw(),
      reinterpret_cast<void*>(info.address() | kDeviceBit),
      info.shape.data(),
      info.shape.size(),
      ToBufferType(info.dtype),
      kind == ViewKind::kWithNoLayout ? nullptr : &layout,
      device.raw};
  args.on_delete_callback = [](void*, void* count) {
    ++*static_cast<int*>(count);
  };
  args.on_delete_callback_arg = &releases;
  if (kind == ViewKind::kOfPinnedMemory) {
    args.device_buffer_ptr = info.data;
    for (const Memory& memory : device.memories) {
      if (memory.kind == "pinned_host") args.memory = memory.raw;
    }
  }
  return Buffer::Own(client, client->plugin().Call(args).buffer);
}

// Donates `buffer` to kDouble, with none of the checks of Executable::Run.
Buffer Double(const Buffer& buffer) {
  const ClientPtr& client = buffer.client();
  const Plugin& plugin = client->plugin();
  std::string code = kDouble;
  c_api::Program program{
      {sizeof(program)}, code.data(), code.size(), "mlir", 4};
  // A CompileOptionsProto for one replica and one partition.
  constexpr std::string_view kOptions = "\x1a\x04\x20\x01\x28\x01";
  const Unique<PJRT_LoadedExecutable, c_api::LoadedExecutable_Destroy> loaded(
      plugin
          .Call(c_api::Client_Compile{
              {}, client->raw(), &program, kOptions.data(), kOptions.size()})
          .executable,
      {plugin});
  c_api::ExecuteOptions options;
  PJRT_Buffer* const input = buffer.Use().get();
  PJRT_Buffer* const* const inputs = &input;
  PJRT_Buffer* output = nullptr;
  PJRT_Buffer** const outputs = &output;
  plugin.Call(c_api::LoadedExecutable_Execute{{},
                                              loaded.get(),
                                              &options,
                                              &inputs,
                                              /*num_devices=*/1,
                                              /*num_args=*/1,
                                              &outputs});
  Buffer result = Buffer::Own(client, output);
  result.Await();
  return result;
}

bool DoublingFailsWith(const Buffer& buffer, std::string_view text) {
  try {
    Double(buffer);
  } catch (const PluginError& error) {
    return std::string_view(error.message()).find(text) !=
           std::string_view::npos;
  }
  return false;
}

template <typename Args>
bool CallAborts(const Buffer& buffer) {
  const Args args{{}, buffer.Use().get()};
  const pid_t child = fork();
  if (child == 0) {
    buffer.client()->plugin().Call(args);
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

// First, while no thread of the plugin can hold a lock across the fork.
TEST_CASE_FIXTURE(OnStandIn, "asking for a missing layout aborts") {
  const Tensor lender = Ramp();
  int releases = 0;
  for (const ViewKind kind :
       {ViewKind::kWithNoLayout, ViewKind::kOfDeviceMemory}) {
    const Buffer view = ViewOf(client, lender, kind, releases);
    const bool has_none = kind == ViewKind::kWithNoLayout;
    CHECK(CallAborts<c_api::Layouts_PJRT_Buffer_MemoryLayout>(view) ==
          has_none);
    CHECK(CallAborts<c_api::Buffer_GetMemoryLayout>(view) == has_none);
  }
}

TEST_CASE_FIXTURE(OnStandIn,
                  "donating an exported buffer fails and leaves it valid") {
  Buffer buffer = FromDLPack(client, Ramp());
  {
    const Tensor loan = buffer.Lend();
    CHECK(DoublingFailsWith(buffer, "with external reference"));
    CHECK(Values(buffer) == kRamp);
  }
  Buffer result = Double(buffer);
  CHECK(buffer.IsDeleted());
  CHECK(Values(result) == kDoubled);
}

TEST_CASE_FIXTURE(OnStandIn, "donated view is reused in place") {
  const Tensor lender = Ramp();
  int releases = 0;
  Buffer result =
      Double(ViewOf(client, lender, ViewKind::kOfDeviceMemory, releases));
  CHECK(result.Describe().address() == (lender.info().address() | kDeviceBit));
  CHECK(Values(lender) == kDoubled);
  CHECK(releases == 0);
  result.Delete();
  CHECK(releases == 1);
}

TEST_CASE_FIXTURE(OnStandIn, "ready streams rotate through four") {
  std::array<intptr_t, 5> streams{};
  for (intptr_t& stream : streams) {
    stream = client->plugin()
                 .Call(c_api::Get_Stream_For_External_Ready_Events{
                     {}, client->devices().front().raw})
                 .stream;
  }
  CHECK(std::set(streams.begin(), streams.end()).size() == 4);
  CHECK(streams[4] == streams[0]);
}

TEST_CASE_FIXTURE(OnStandIn, "run on a view of pinned memory fails") {
  const Tensor lender = Ramp();
  int releases = 0;
  const Buffer view =
      ViewOf(client, lender, ViewKind::kOfPinnedMemory, releases);
  CHECK(view.memory()->kind == "pinned_host");
  CHECK(DoublingFailsWith(view, "E1200"));
}

}  // namespace
}  // namespace xla_bridge::pjrt
