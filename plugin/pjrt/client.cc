#include "plugin/pjrt/client.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "plugin/dlpack/error.h"
#include "plugin/pjrt/element_type.h"
#include "plugin/pjrt/event.h"
#include "plugin/pjrt/layout.h"

namespace xla_bridge::pjrt {
namespace {

// The result points into `name` and `option`.
c_api::NamedValue ToNamedValue(const std::string& name, const Option& option) {
  using Type = c_api::NamedValue_Type;
  c_api::NamedValue value;
  value.name = name.data();
  value.name_size = name.size();
  value.value_size = 1;
  if (const auto* flag = std::get_if<bool>(&option)) {
    value.type = Type::kBool;
    value.bool_value = *flag;
  } else if (const auto* integer = std::get_if<int64_t>(&option)) {
    value.type = Type::kInt64;
    value.int64_value = *integer;
  } else if (const auto* real = std::get_if<float>(&option)) {
    value.type = Type::kFloat;
    value.float_value = *real;
  } else if (const auto* text = std::get_if<std::string>(&option)) {
    value.type = Type::kString;
    value.string_value = text->data();
    value.value_size = text->size();
  } else {
    const auto& list = std::get<std::vector<int64_t>>(option);
    value.type = Type::kInt64List;
    value.int64_array_value = list.data();
    value.value_size = list.size();
  }
  return value;
}

std::vector<Memory> ListMemories(const Plugin& plugin, PJRT_Device* device) {
  const auto all =
      plugin.CallIfImplemented(c_api::Device_AddressableMemories{{}, device});
  const auto first =
      plugin.CallIfImplemented(c_api::Device_DefaultMemory{{}, device});
  if (!all || !first) return {};
  std::vector<Memory> memories;
  for (size_t i = 0; i < all->num_memories; ++i) {
    const auto kind = plugin.Call(c_api::Memory_Kind{{}, all->memories[i]});
    memories.insert(
        kind.memory == first->memory ? memories.begin() : memories.end(),
        {kind.memory, {kind.kind, kind.kind_size}});
  }
  return memories;
}

Device DescribeDevice(const Plugin& plugin, const Platform* platform,
                      PJRT_Device* raw) {
  PJRT_DeviceDescription* description =
      plugin.Call(c_api::Device_GetDescription{{}, raw}).device_description;
  const int id = plugin.Call(c_api::DeviceDescription_Id{{}, description}).id;
  const auto kind = plugin.Call(c_api::DeviceDescription_Kind{{}, description});
  const auto hardware =
      plugin.CallIfImplemented(c_api::Device_LocalHardwareId{{}, raw});
  const int hardware_id = hardware ? hardware->local_hardware_id : -1;
  DLDevice location{kDLExtDev, id};
  if (platform != nullptr && hardware_id >= 0) {
    location = {static_cast<DLDeviceType>(platform->device_type), hardware_id};
  }
  return {raw,         id,
          hardware_id, {kind.device_kind, kind.device_kind_size},
          location,    ListMemories(plugin, raw)};
}

Capabilities MakeCapabilities(const Plugin& plugin) {
  Capabilities capabilities;
  capabilities.name = "pjrt";
  capabilities.alignment = INT64_MAX;  // Whatever its platform asks for.
  // A plugin can view other orders, but no executable would take the result.
  capabilities.layouts = Layouts::kRowMajor;
  capabilities.dtypes = KnownDTypes(plugin.version().minor_version);
  for (size_t i = 0; i < DType::kCount; ++i) {
    capabilities.copied_dtypes[i] =
        DType::At(i).is_sub_byte();  // XLA packs them.
  }
  capabilities.honors_read_only = true;
  return capabilities;
}

}  // namespace

bool IsAddressable(DLDevice location) {
  return location.device_type != kDLTPU && location.device_type != kDLExtDev;
}

std::shared_ptr<Client> Client::Create(Plugin plugin, const Options& options) {
  std::vector<c_api::NamedValue> values;
  for (const auto& [name, option] : options)
    values.push_back(ToNamedValue(name, option));
  PJRT_Client* raw =
      plugin.Call(c_api::Client_Create{{}, values.data(), values.size()})
          .client;
  return Wrap(plugin, raw,
              Owner(raw, Destroyer<c_api::Client_Destroy>{plugin}));
}

std::shared_ptr<Client> Client::Wrap(Plugin plugin, PJRT_Client* raw,
                                     Owner keeper) {
  if (raw == nullptr) throw std::invalid_argument("The PJRT_Client is null.");
  return std::shared_ptr<Client>(new Client(plugin, raw, std::move(keeper)));
}

Client::Client(Plugin plugin, PJRT_Client* raw, Owner keeper)
    : plugin_(plugin),
      raw_(raw),
      keeper_(std::move(keeper)),
      capabilities_(MakeCapabilities(plugin)) {
  const auto name = plugin_.Call(c_api::Client_PlatformName{{}, raw_});
  platform_name_.assign(name.platform_name, name.platform_name_size);
  const Platform* platform = FindPlatform(platform_name_);
  const auto listed = plugin_.Call(c_api::Client_AddressableDevices{{}, raw_});
  for (size_t i = 0; i < listed.num_addressable_devices; ++i) {
    devices_.push_back(
        DescribeDevice(plugin_, platform, listed.addressable_devices[i]));
  }
  if (devices_.empty()) {
    Throw(ErrorKind::kDevice, "The ", platform_name_,
          " client has no device in this process.");
  }
}

Client::~Client() { DropOffPluginThreads(std::move(keeper_)); }

bool Client::Imports(const Device& device) const {
  if (!IsAddressable(device.location)) return false;
  const std::lock_guard lock(probe_mutex_);
  if (!has_views_) has_views_ = TryView(device);
  return *has_views_;
}

// Views a scalar of the plugin's own making, so that the pointer is a valid
// one.
bool Client::TryView(const Device& device) const {
  using UniqueBuffer = Unique<PJRT_Buffer, c_api::Buffer_Destroy>;
  static constexpr float kZero = 0;
  c_api::Client_BufferFromHostBuffer upload{
      {}, raw_, &kZero, ToBufferType(DType::FromName("float32"))};
  upload.device = device.raw;
  upload = plugin_.Call(upload);
  const UniqueBuffer scalar(upload.buffer, {plugin_});
  Event(plugin_, upload.done_with_host_buffer).Await();
  const auto pointer = plugin_.CallIfImplemented(
      c_api::Buffer_OpaqueDeviceMemoryDataPointer{{}, scalar.get()});
  if (!pointer) return false;

  const Dims no_dimensions;
  c_api::Buffer_MemoryLayout layout = UntiledLayout(no_dimensions);
  c_api::Client_CreateViewOfDeviceBuffer args{
      {}, raw_, pointer->device_memory_ptr};
  args.element_type = upload.type;
  args.layout = &layout;
  args.device = device.raw;
  args.on_delete_callback = [](void*, void*) {};
  const auto viewed = plugin_.CallIfImplemented(args);
  const UniqueBuffer view(viewed ? viewed->buffer : nullptr, {plugin_});
  return view != nullptr;
}

const Device& Client::DeviceAt(DLDevice location) const {
  for (const Device& device : devices_) {
    if (device.location == location) return device;
  }
  ThrowMissing(DeviceName(location));
}

const Device& Client::DeviceOf(const PJRT_Device* raw) const {
  for (const Device& device : devices_) {
    if (device.raw == raw) return device;
  }
  ThrowMissing("of another client");
}

const Device& Client::Place(DLDevice source) const {
  const Device& first = devices_.front();
  const Platform* platform = FindPlatform(source.device_type);
  if (platform == nullptr ||
      platform->device_type != first.location.device_type) {
    return first;
  }
  const DLDevice location{first.location.device_type, source.device_id};
  // Any device can read pinned memory, and most producers call all of it 0.
  if (source.device_type == platform->pinned_type &&
      std::none_of(devices_.begin(), devices_.end(),
                   [&](const Device& d) { return d.location == location; })) {
    return first;
  }
  return DeviceAt(location);
}

std::optional<int64_t> Client::Stream(const Device& device) const {
  const Platform* platform = FindPlatform(device.location.device_type);
  if (platform == nullptr || !platform->has_streams) return std::nullopt;
  // XLA's GPU client answers with the next of four streams each time, and a
  // view waits only for the one that it is given. So the first answer is kept.
  const std::lock_guard lock(streams_mutex_);
  if (const auto kept = ready_streams_.find(device.raw);
      kept != ready_streams_.end()) {
    return kept->second;
  }
  const auto found = plugin_.CallIfImplemented(
      c_api::Get_Stream_For_External_Ready_Events{{}, device.raw});
  if (!found) return std::nullopt;
  return ready_streams_[device.raw] = found->stream;
}

void Client::ThrowMissing(std::string_view name) const {
  std::string names;
  for (const Device& device : devices_) {
    names += (names.empty() ? "" : ", ") + DeviceName(device.location);
  }
  Throw(ErrorKind::kDevice, "pjrt has no device ", name, ". It has ", names,
        "; pass one of them as device=");
}

}  // namespace xla_bridge::pjrt
