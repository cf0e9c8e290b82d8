#ifndef PLUGIN_DLPACK_PLATFORM_H_
#define PLUGIN_DLPACK_PLATFORM_H_

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace xla_bridge {

// A kind of hardware. Device types are DLPack's; 0 means that there is none.
struct Platform {
  std::string name;  // As PJRT spells it.
  int32_t device_type = 0;
  int32_t pinned_type = 0;   // Host memory that the device can address.
  int32_t managed_type = 0;  // Memory that migrates on demand.
  int64_t alignment = 1;     // What XLA requires of a buffer, in bytes.
  bool host_readable = false;
  bool has_streams = false;
  std::vector<int64_t> invalid_streams;  // Numbers that name no stream here.
  // Frameworks drop a buffer while work that reads it is still queued, so a
  // loan may end only after the borrower's queue has drained.
  bool needs_fence = false;
};

// Adds a row for the life of the process. Throws std::invalid_argument if the
// row is malformed, or its name or one of its device types is taken.
void RegisterPlatform(Platform platform);

// These return null if there is no such row.
const Platform* FindPlatform(int32_t device_type);
const Platform* FindPlatform(std::string_view name);

inline constexpr DLDevice kHost = {kDLCPU, 0};

inline bool operator==(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

bool HostCanRead(DLDevice memory);

// Whether a tensor on `device` can be a view of `memory`.
bool CanAddress(DLDevice device, DLDevice memory);

// Throws std::invalid_argument unless the array API allows a consumer to pass
// `stream` for `memory`.
void CheckStream(DLDevice memory, std::optional<int64_t> stream);

// "cuda:1", or "cuda:1 (pinned host)".
std::string DeviceName(DLDevice device);

}  // namespace xla_bridge

#endif  // PLUGIN_DLPACK_PLATFORM_H_
