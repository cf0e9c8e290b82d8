#ifndef PLUGIN_PJRT_CLIENT_H_
#define PLUGIN_PJRT_CLIENT_H_

#include <dlpack/dlpack.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "plugin/dlpack/planner.h"
#include "plugin/dlpack/platform.h"
#include "plugin/dlpack/tensor.h"
#include "plugin/pjrt/plugin.h"

namespace xla_bridge::pjrt {

// Spell out std::string and int64_t: a bare literal may convert to bool.
using Option =
    std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>;
using Options = std::map<std::string, Option>;

struct Memory {
  PJRT_Memory* raw;
  std::string kind;  // "device", "pinned_host", ...
};

// One of the devices that this process can use. Its client owns it.
struct Device {
  PJRT_Device* raw;
  int id;           // PJRT's own, which is unique across processes.
  int hardware_id;  // The driver's, such as a CUDA ordinal; -1 if it has none.
  std::string kind;
  // DLPack's name for its default memory. That is (kDLExtDev, id) if the
  // platform has no row or the device no hardware id.
  DLDevice location;
  std::vector<Memory> memories;  // The default one first. There may be none.
};

// A PJRT client. Its buffers, its executables and the work that they have
// queued each keep it alive. Thread-safe.
class Client {
 public:
  static std::shared_ptr<Client> Create(Plugin plugin,
                                        const Options& options = {});

  // For a client that other code owns and destroys. `keeper`, which may be
  // null, is dropped once nothing here needs the client.
  static std::shared_ptr<Client> Wrap(Plugin plugin, PJRT_Client* raw,
                                      Owner keeper);

  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  const Plugin& plugin() const { return plugin_; }
  PJRT_Client* raw() const { return raw_; }
  const std::string& platform_name() const { return platform_name_; }
  const std::vector<Device>& devices() const {
    return devices_;
  }  // Never empty.

  // What it can adopt in place, for the planner.
  const Capabilities& capabilities() const { return capabilities_; }

  // Whether the plugin can view foreign memory on `device`. The first call
  // finds out by trying.
  bool Imports(const Device& device) const;

  // These throw kDevice, listing the devices that there are.
  const Device& DeviceAt(DLDevice location) const;
  const Device& DeviceOf(const PJRT_Device* raw) const;

  // Where a tensor from `source` lands: on the same hardware if that is of this
  // platform, else on the first device.
  const Device& Place(DLDevice source) const;

  // The stream that a producer must make its tensor ready on, if there is one.
  // It is the same for the life of this object, and every view waits for it.
  std::optional<int64_t> Stream(const Device& device) const;

 private:
  Client(Plugin plugin, PJRT_Client* raw, Owner keeper);

  [[noreturn]] void ThrowMissing(std::string_view name) const;
  bool TryView(const Device& device) const;

  Plugin plugin_;
  PJRT_Client* raw_;
  Owner keeper_;
  std::string platform_name_;
  std::vector<Device> devices_;
  Capabilities capabilities_;
  mutable std::mutex probe_mutex_;
  mutable std::optional<bool> has_views_;  // Guarded by `probe_mutex_`.
  mutable std::mutex streams_mutex_;
  // Guarded by `streams_mutex_`.
  mutable std::map<const PJRT_Device*, int64_t> ready_streams_;
};

// Whether a pointer into memory at `location` means anything to other code.
bool IsAddressable(DLDevice location);

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_CLIENT_H_
