// The stand-in's platform name, hardware ids and streams.

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "tests/doubles/standin.h"

namespace standin {
namespace {

// standin.py's streams_of gives the same numbers.
constexpr intptr_t kFirstStream = 0x1000;
constexpr intptr_t kStreamsPerDevice = 4;

// What no packaged header of this version declares.
struct GetStreamArgs {
  size_t struct_size;
  PJRT_Device* device;
  intptr_t stream;
};
struct WaitOnStreamArgs {
  size_t struct_size;
  intptr_t stream;
  PJRT_Buffer* buffer;
};
struct StreamExtension {
  PJRT_Extension_Base base;
  PJRT_Error* (*get_stream)(GetStreamArgs*);
  PJRT_Error* (*wait_on_stream)(WaitOnStreamArgs*);
};

struct State {
  StreamExtension streams{};

  std::mutex mutex;  // Guards the rest.
  std::map<PJRT_Client*, std::vector<PJRT_Device*>> local_order;
  std::map<PJRT_Device*, intptr_t> streams_given;
};

State& state = *new State;

}  // namespace

int HardwareId(PJRT_Device* device) {
  return configuration.hardware_ids.at(
      CPU(PJRT_Device_LocalHardwareId, device).local_hardware_id);
}

void OverrideIdentity(PJRT_Api& api) {
  api.PJRT_Client_Create = [](PJRT_Client_Create_Args* args) {
    PJRT_NamedValue count{};
    count.struct_size = PJRT_NamedValue_STRUCT_SIZE;
    count.name = "cpu_device_count";
    count.name_size = std::strlen(count.name);
    count.type = PJRT_NamedValue_kInt64;
    count.int64_value = static_cast<int64_t>(configuration.hardware_ids.size());
    count.value_size = 1;
    args->create_options = &count;
    args->num_options = 1;
    return configuration.cpu->PJRT_Client_Create(args);
  };
  const auto name = [](auto* args) -> PJRT_Error* {
    args->platform_name = configuration.platform.data();
    args->platform_name_size = configuration.platform.size();
    return nullptr;
  };
  api.PJRT_Client_PlatformName = name;
  api.PJRT_TopologyDescription_PlatformName = name;
  api.PJRT_Client_PlatformVersion = [](auto* args) -> PJRT_Error* {
    args->platform_version = configuration.version.data();
    args->platform_version_size = configuration.version.size();
    return nullptr;
  };
  api.PJRT_Device_LocalHardwareId = [](auto* args) -> PJRT_Error* {
    args->local_hardware_id = HardwareId(args->device);
    return nullptr;
  };
  api.PJRT_Client_LookupAddressableDevice = [](auto* args) {
    const auto& ids = configuration.hardware_ids;
    auto inner = *args;
    inner.local_hardware_id = static_cast<int>(
        std::find(ids.begin(), ids.end(), args->local_hardware_id) -
        ids.begin());
    PJRT_Error* error =
        configuration.cpu->PJRT_Client_LookupAddressableDevice(&inner);
    args->addressable_device = inner.addressable_device;
    return error;
  };
  // The local order is neither that of the ids nor that of the hardware.
  api.PJRT_Client_AddressableDevices = [](auto* args) -> PJRT_Error* {
    const auto all = CPU(PJRT_Client_AddressableDevices, args->client);
    const std::lock_guard lock(state.mutex);
    auto& order = state.local_order[args->client];
    order.resize(all.num_addressable_devices);
    std::reverse_copy(all.addressable_devices,
                      all.addressable_devices + order.size(), order.begin());
    args->addressable_devices = order.data();
    args->num_addressable_devices = order.size();
    return nullptr;
  };
}

void AddStreams(PJRT_Api& api) {
  state.streams.base = {sizeof(StreamExtension), PJRT_Extension_Type_Stream,
                        api.extension_start};
  state.streams.get_stream = [](GetStreamArgs* args) -> PJRT_Error* {
    const intptr_t first =
        kFirstStream + kStreamsPerDevice * HardwareId(args->device);
    const std::lock_guard lock(state.mutex);
    args->stream =
        first + state.streams_given[args->device]++ % kStreamsPerDevice;
    return nullptr;
  };
  // No consumer has a real stream, so the host waits in its place.
  state.streams.wait_on_stream = [](WaitOnStreamArgs* args) -> PJRT_Error* {
    Log("wait", args->stream);
    AwaitAndDestroy(CPU(PJRT_Buffer_ReadyEvent, args->buffer).event);
    return nullptr;
  };
  api.extension_start = &state.streams.base;
}

}  // namespace standin
