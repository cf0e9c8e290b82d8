// A PJRT plugin that poses as an accelerator and computes on the CPU plugin.
// standin.py builds and drives it. Each copy of the library is one platform.

#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// Makes an address non-canonical, so that the host faults on it.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;
constexpr uintptr_t kCpuAlignment = 64;
constexpr intptr_t kFirstStream = 0x1000;

using Call = PJRT_Error* (*)(void*);
constexpr size_t kFirstCall = offsetof(PJRT_Api, PJRT_Error_Destroy);
constexpr size_t kCalls = (sizeof(PJRT_Api) - kFirstCall) / sizeof(Call);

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

struct OwnError {
  PJRT_Error_Code code;
  std::string message;
};

struct View {
  void* pointer;  // As the caller gave it.
  void (*release)(void*, void*);
  void* argument;
  int external_references = 0;
  bool deleted = false;
};

struct Fault {
  PJRT_Error_Code code = PJRT_Error_Code_OK;
  int calls_to_spare = 0;
};

struct State {
  const PJRT_Api* cpu = nullptr;
  PJRT_Api overrides{};
  PJRT_Api api{};
  StreamExtension streams{};
  std::string platform;
  std::string version;
  std::vector<int> hardware_ids;  // By the CPU plugin's own.

  std::mutex mutex;  // Guards the rest.
  bool tiled = false;
  std::string log;
  std::array<Fault, kCalls> faults;
  std::set<const PJRT_Error*> live_errors;
  std::map<const PJRT_Error*, OwnError*> own_errors;
  std::map<PJRT_Buffer*, View> views;
  std::map<PJRT_Client*, std::vector<PJRT_Device*>> local_order;
  std::map<int, PJRT_Event*> last_work;  // By hardware id.
};

State& state = *new State;

// Calls the CPU plugin where failure would be a fault of this file.
#define CPU(function, ...)                                                   \
  [&] {                                                                      \
    function##_Args call{function##_Args_STRUCT_SIZE, nullptr, __VA_ARGS__}; \
    if (state.cpu->function(&call) != nullptr) std::abort();                 \
    return call;                                                             \
  }()

void Log(const char* what, intptr_t first, intptr_t second = 0) {
  const std::lock_guard lock(state.mutex);
  state.log += std::string(what) + " " + std::to_string(first) + " " +
               std::to_string(second) + "\n";
}

PJRT_Error* NewError(PJRT_Error_Code code, std::string message) {
  auto* own = new OwnError{code, std::move(message)};
  auto* error = reinterpret_cast<PJRT_Error*>(own);
  const std::lock_guard lock(state.mutex);
  state.own_errors[error] = own;
  return error;
}

OwnError* FindOwn(const PJRT_Error* error) {
  const std::lock_guard lock(state.mutex);
  const auto found = state.own_errors.find(error);
  return found == state.own_errors.end() ? nullptr : found->second;
}

Call* CallsOf(PJRT_Api& api) {
  return reinterpret_cast<Call*>(reinterpret_cast<char*>(&api) + kFirstCall);
}

// Every call that can fail passes through here.
template <size_t kIndex>
PJRT_Error* Intercept(void* args) {
  Log("call", kIndex);
  PJRT_Error_Code code = PJRT_Error_Code_OK;
  {
    const std::lock_guard lock(state.mutex);
    Fault& fault = state.faults[kIndex];
    if (fault.code != PJRT_Error_Code_OK && fault.calls_to_spare-- <= 0) {
      code = fault.code;
    }
  }
  PJRT_Error* error = code != PJRT_Error_Code_OK
                          ? NewError(code, "the stand-in was told to fail")
                          : CallsOf(state.overrides)[kIndex](args);
  const std::lock_guard lock(state.mutex);
  if (error != nullptr) state.live_errors.insert(error);
  return error;
}

template <size_t... kIndexes>
void InterceptAll(std::index_sequence<kIndexes...> /*indexes*/) {
  ((CallsOf(state.api)[kIndexes] = Intercept<kIndexes>), ...);
}

int HardwareId(PJRT_Device* device) {
  return state.hardware_ids.at(
      CPU(PJRT_Device_LocalHardwareId, device).local_hardware_id);
}

bool IsDeviceMemory(PJRT_Memory* memory) {
  if (memory == nullptr) return true;
  const auto kind = CPU(PJRT_Memory_Kind, memory);
  return std::string_view(kind.kind, kind.kind_size) == "device";
}

bool IsOnDevice(PJRT_Buffer* buffer) {
  return IsDeviceMemory(CPU(PJRT_Buffer_Memory, buffer).memory);
}

uintptr_t PublicAddress(PJRT_Buffer* buffer, uintptr_t address) {
  const uintptr_t bit = address != 0 && IsOnDevice(buffer) ? kDeviceBit : 0;
  const std::lock_guard lock(state.mutex);
  const auto view = state.views.find(buffer);
  return view == state.views.end()
             ? address | bit
             : reinterpret_cast<uintptr_t>(view->second.pointer);
}

// Like XLA's GPU client, lets go of a view without waiting for queued work.
template <typename Change>
void UpdateView(PJRT_Buffer* buffer, Change change) {
  std::unique_lock lock(state.mutex);
  const auto found = state.views.find(buffer);
  if (found == state.views.end()) return;
  change(found->second);
  const View view = found->second;
  if (!view.deleted || view.external_references > 0) return;
  state.views.erase(found);
  lock.unlock();
  if (view.release != nullptr) view.release(view.pointer, view.argument);
}

PJRT_Error* CreateView(PJRT_Client_CreateViewOfDeviceBuffer_Args* args) {
  const auto given = reinterpret_cast<uintptr_t>(args->device_buffer_ptr);
  const bool on_device = IsDeviceMemory(args->memory);
  Log("view", args->stream, static_cast<intptr_t>(given));
  if (on_device && state.platform == "tpu") {
    return NewError(PJRT_Error_Code_UNIMPLEMENTED, "a TPU has no views");
  }
  if (given != 0 && on_device != ((given & kDeviceBit) != 0)) {
    return NewError(PJRT_Error_Code_INVALID_ARGUMENT, "wrong kind of memory");
  }
  if (given % 16 != 0) {
    return NewError(PJRT_Error_Code_FAILED_PRECONDITION, "misaligned view");
  }
  auto inner = *args;
  inner.stream = 0;
  inner.device_buffer_ptr = reinterpret_cast<void*>(given & ~kDeviceBit);
  inner.on_delete_callback_arg = nullptr;
  inner.on_delete_callback = [](void*, void* twin) { std::free(twin); };
  // A GPU takes 16-byte alignment and the CPU does not, so compute on a twin.
  if (given % kCpuAlignment != 0) {
    if (PJRT_Error* error = [&] {
          auto probe = inner;
          probe.device_buffer_ptr = reinterpret_cast<void*>(kCpuAlignment);
          PJRT_Error* failed =
              state.cpu->PJRT_Client_CreateViewOfDeviceBuffer(&probe);
          inner.buffer = probe.buffer;
          return failed;
        }()) {
      return error;
    }
    const size_t size = CPU(PJRT_Buffer_OnDeviceSizeInBytes, inner.buffer)
                            .on_device_size_in_bytes;
    CPU(PJRT_Buffer_Destroy, inner.buffer);
    void* twin = std::aligned_alloc(kCpuAlignment, (size | 63) + 1);
    std::memcpy(twin, inner.device_buffer_ptr, size);
    inner.device_buffer_ptr = inner.on_delete_callback_arg = twin;
  }
  PJRT_Error* error = state.cpu->PJRT_Client_CreateViewOfDeviceBuffer(&inner);
  if (error != nullptr) return error;
  args->buffer = inner.buffer;
  const std::lock_guard lock(state.mutex);
  state.views[args->buffer] = {args->device_buffer_ptr,
                               args->on_delete_callback,
                               args->on_delete_callback_arg};
  return nullptr;
}

void AwaitAndDestroy(PJRT_Event* event) {
  if (event == nullptr) return;
  PJRT_Event_Await_Args wait{PJRT_Event_Await_Args_STRUCT_SIZE, nullptr, event};
  PJRT_Error_Destroy_Args drop{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr,
                               state.cpu->PJRT_Event_Await(&wait)};
  state.cpu->PJRT_Error_Destroy(&drop);
  CPU(PJRT_Event_Destroy, event);
}

// Work on a device runs in order, as on a stream, and after the call returns.
PJRT_Error* Execute(PJRT_LoadedExecutable_Execute_Args* args) {
  static auto& launching = *new std::mutex;
  const std::lock_guard one_at_a_time(launching);
  for (auto& [id, event] : state.last_work) {
    AwaitAndDestroy(std::exchange(event, nullptr));
  }
  // torch_xla's options are older, and shorter, than the CPU plugin accepts.
  PJRT_ExecuteOptions options{};
  std::memcpy(&options, args->options,
              std::min(args->options->struct_size, sizeof(options)));
  options.struct_size = sizeof(options);
  auto inner = *args;
  inner.options = &options;
  PJRT_Error* error = state.cpu->PJRT_LoadedExecutable_Execute(&inner);
  if (error != nullptr) return error;
  PJRT_Executable* executable =
      CPU(PJRT_LoadedExecutable_GetExecutable, args->executable).executable;
  const size_t outputs =
      CPU(PJRT_Executable_NumOutputs, executable).num_outputs;
  CPU(PJRT_Executable_Destroy, executable);
  for (size_t i = 0; outputs > 0 && i < args->num_devices; ++i) {
    PJRT_Buffer* output = args->output_lists[i][0];
    state.last_work[HardwareId(CPU(PJRT_Buffer_Device, output).device)] =
        CPU(PJRT_Buffer_ReadyEvent, output).event;
  }
  return nullptr;
}

void OverrideIdentity(PJRT_Api& api) {
  api.PJRT_Client_Create = [](PJRT_Client_Create_Args* args) {
    PJRT_NamedValue count{};
    count.struct_size = PJRT_NamedValue_STRUCT_SIZE;
    count.name = "cpu_device_count";
    count.name_size = std::strlen(count.name);
    count.type = PJRT_NamedValue_kInt64;
    count.int64_value = static_cast<int64_t>(state.hardware_ids.size());
    count.value_size = 1;
    args->create_options = &count;
    args->num_options = 1;
    return state.cpu->PJRT_Client_Create(args);
  };
  const auto name = [](auto* args) -> PJRT_Error* {
    args->platform_name = state.platform.data();
    args->platform_name_size = state.platform.size();
    return nullptr;
  };
  api.PJRT_Client_PlatformName = name;
  api.PJRT_TopologyDescription_PlatformName = name;
  api.PJRT_Client_PlatformVersion = [](auto* args) -> PJRT_Error* {
    args->platform_version = state.version.data();
    args->platform_version_size = state.version.size();
    return nullptr;
  };
  api.PJRT_Device_LocalHardwareId = [](auto* args) -> PJRT_Error* {
    args->local_hardware_id = HardwareId(args->device);
    return nullptr;
  };
  api.PJRT_Client_LookupAddressableDevice = [](auto* args) {
    const auto& ids = state.hardware_ids;
    auto inner = *args;
    inner.local_hardware_id = static_cast<int>(
        std::find(ids.begin(), ids.end(), args->local_hardware_id) -
        ids.begin());
    PJRT_Error* error = state.cpu->PJRT_Client_LookupAddressableDevice(&inner);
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

void OverrideBuffers(PJRT_Api& api) {
  api.PJRT_Client_CreateViewOfDeviceBuffer = CreateView;
  api.PJRT_LoadedExecutable_Execute = Execute;
  api.PJRT_Client_BufferFromHostBuffer = [](auto* args) {
    auto inner = *args;  // An accelerator never aliases host memory.
    inner.host_buffer_semantics =
        PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
    PJRT_Error* error = state.cpu->PJRT_Client_BufferFromHostBuffer(&inner);
    args->done_with_host_buffer = inner.done_with_host_buffer;
    args->buffer = inner.buffer;
    return error;
  };
  api.PJRT_Buffer_IsOnCpu = [](auto* args) -> PJRT_Error* {
    args->is_on_cpu = false;
    return nullptr;
  };
  api.PJRT_Buffer_UnsafePointer = [](auto* args) {
    PJRT_Error* error = state.cpu->PJRT_Buffer_UnsafePointer(args);
    if (error != nullptr) return error;
    args->buffer_pointer = PublicAddress(args->buffer, args->buffer_pointer);
    return error;
  };
  api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer = [](auto* args) {
    PJRT_Error* error =
        state.cpu->PJRT_Buffer_OpaqueDeviceMemoryDataPointer(args);
    if (error != nullptr) return error;
    args->device_memory_ptr = reinterpret_cast<void*>(PublicAddress(
        args->buffer, reinterpret_cast<uintptr_t>(args->device_memory_ptr)));
    return error;
  };
  api.PJRT_Buffer_GetMemoryLayout = [](auto* args) {
    static constexpr int64_t kTile[] = {128};
    static constexpr size_t kTileRank[] = {1};
    PJRT_Error* error = state.cpu->PJRT_Buffer_GetMemoryLayout(args);
    if (error == nullptr && state.tiled && IsOnDevice(args->buffer)) {
      args->layout.tiled.tile_dims = kTile;
      args->layout.tiled.tile_dim_sizes = kTileRank;
      args->layout.tiled.num_tiles = 1;
    }
    return error;
  };
  api.PJRT_Buffer_IncreaseExternalReferenceCount = [](auto* args) {
    PJRT_Error* error =
        state.cpu->PJRT_Buffer_IncreaseExternalReferenceCount(args);
    if (error != nullptr) return error;
    UpdateView(args->buffer, [](View& view) { ++view.external_references; });
    return error;
  };
  api.PJRT_Buffer_DecreaseExternalReferenceCount = [](auto* args) {
    UpdateView(args->buffer, [](View& view) { --view.external_references; });
    return state.cpu->PJRT_Buffer_DecreaseExternalReferenceCount(args);
  };
  api.PJRT_Buffer_Delete = [](auto* args) {
    UpdateView(args->buffer, [](View& view) { view.deleted = true; });
    return state.cpu->PJRT_Buffer_Delete(args);
  };
  api.PJRT_Buffer_Destroy = [](auto* args) {
    UpdateView(args->buffer, [](View& view) {
      view.deleted = true;
      view.external_references = 0;
    });
    return state.cpu->PJRT_Buffer_Destroy(args);
  };
}

void OverrideErrors(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) {
    OwnError* own = FindOwn(args->error);
    {
      const std::lock_guard lock(state.mutex);
      state.live_errors.erase(args->error);
      state.own_errors.erase(args->error);
    }
    if (own == nullptr) state.cpu->PJRT_Error_Destroy(args);
    delete own;
  };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    const OwnError* own = FindOwn(args->error);
    if (own == nullptr) return state.cpu->PJRT_Error_Message(args);
    args->message = own->message.data();
    args->message_size = own->message.size();
  };
  api.PJRT_Error_GetCode = [](PJRT_Error_GetCode_Args* args) -> PJRT_Error* {
    const OwnError* own = FindOwn(args->error);
    if (own == nullptr) return state.cpu->PJRT_Error_GetCode(args);
    args->code = own->code;
    return nullptr;
  };
}

void AddStreams(PJRT_Api& api) {
  state.streams.base = {sizeof(StreamExtension), PJRT_Extension_Type_Stream,
                        api.extension_start};
  state.streams.get_stream = [](GetStreamArgs* args) -> PJRT_Error* {
    args->stream = kFirstStream + HardwareId(args->device);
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

}  // namespace

EXPORT const PJRT_Api* GetPjrtApi() { return &state.api; }

EXPORT bool StandInStart(const char* cpu_plugin, const char* platform,
                         const int* hardware_ids, int count) {
  void* library = dlopen(cpu_plugin, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return false;
  state.cpu =
      reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  state.platform = platform;
  state.version = state.platform + " stand-in";
  state.hardware_ids.assign(hardware_ids, hardware_ids + count);
  state.overrides = *state.cpu;
  OverrideIdentity(state.overrides);
  OverrideBuffers(state.overrides);
  state.api = state.overrides;
  InterceptAll(std::make_index_sequence<kCalls>());
  OverrideErrors(state.api);
  if (state.platform != "tpu") AddStreams(state.api);
  return true;
}

EXPORT void StandInSetTiled(bool tiled) { state.tiled = tiled; }

EXPORT void StandInFail(size_t call, int code, int calls_to_spare) {
  const std::lock_guard lock(state.mutex);
  state.faults.at(call) = {static_cast<PJRT_Error_Code>(code), calls_to_spare};
}

EXPORT size_t StandInLiveErrors() {
  const std::lock_guard lock(state.mutex);
  return state.live_errors.size();
}

// The result is valid until the next call.
EXPORT const char* StandInTakeLog() {
  static auto& taken = *new std::string;
  const std::lock_guard lock(state.mutex);
  taken = std::exchange(state.log, {});
  return taken.c_str();
}
