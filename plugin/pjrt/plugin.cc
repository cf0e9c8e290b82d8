#include "plugin/pjrt/plugin.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <set>
#include <system_error>

#include "plugin/dlpack/error.h"

namespace xla_bridge::pjrt {
namespace {

constexpr int kMajorVersion = 0;
// XLA's own floor. From here on, tables and structs have only grown at the end.
constexpr int kOldestMinorVersion = 29;

std::string Sentence(std::string text) {
  text.erase(text.find_last_not_of(" \n") + 1);
  return !text.empty() && text.back() == '.' ? text : text + ".";
}

const PJRT_Api* Open(const std::string& path) {
  const std::string action =
      StrCat("Loading the PJRT plugin '", path.c_str(), "'");
  if (path.find('\0') != std::string::npos) {
    throw PluginError(action, Code::kInvalidArgument,
                      "its path holds a null byte");
  }
  if (struct stat status{}; stat(path.c_str(), &status) != 0) {
    throw PluginError(action, Code::kNotFound,
                      std::generic_category().message(errno));
  }
  // dlopen would look for a bare name along the library path instead.
  const std::string file = path.front() == '/' ? path : "./" + path;
  void* library = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the message is per thread.
    throw PluginError(action, Code::kInvalidArgument, dlerror());
  }
  void* entry = dlsym(library, "GetPjrtApi");
  if (entry == nullptr) {
    dlclose(library);
    throw PluginError(
        action, Code::kInvalidArgument,
        "the library exports no GetPjrtApi, so it is not a PJRT plugin");
  }
  return reinterpret_cast<const PJRT_Api* (*)()>(entry)();
}

}  // namespace

const char* CodeName(Code code) {
  constexpr std::array kNames{"OK",
                              "CANCELLED",
                              "UNKNOWN",
                              "INVALID_ARGUMENT",
                              "DEADLINE_EXCEEDED",
                              "NOT_FOUND",
                              "ALREADY_EXISTS",
                              "PERMISSION_DENIED",
                              "RESOURCE_EXHAUSTED",
                              "FAILED_PRECONDITION",
                              "ABORTED",
                              "OUT_OF_RANGE",
                              "UNIMPLEMENTED",
                              "INTERNAL",
                              "UNAVAILABLE",
                              "DATA_LOSS",
                              "UNAUTHENTICATED"};
  const auto index = static_cast<size_t>(code);
  return index < kNames.size() ? kNames[index] : "UNKNOWN";
}

PluginError::PluginError(std::string_view action, Code code,
                         const std::string& message)
    : std::runtime_error(Sentence(
          StrCat(action, " failed with ", CodeName(code), ": ", message))),
      code_(code),
      message_(message) {}

Plugin Plugin::Load(const std::string& path) {
  const Plugin plugin(Open(path));
  static std::mutex mutex;
  static auto* const initialized = new std::set<const PJRT_Api*>;
  const std::lock_guard lock(mutex);
  if (initialized->count(plugin.api()) == 0) {
    plugin.Call(c_api::Plugin_Initialize{});
    initialized->insert(plugin.api());
  }
  return plugin;
}

Plugin::Plugin(const PJRT_Api* api)
    : api_(reinterpret_cast<const c_api::Api*>(api)) {
  constexpr std::string_view kAction = "Reading the plugin's PJRT_Api";
  if (api_ == nullptr || api_->header.struct_size < sizeof(c_api::Api)) {
    throw PluginError(kAction, Code::kFailedPrecondition,
                      "it is null, or too short to hold a version");
  }
  if (version().major_version != kMajorVersion ||
      version().minor_version < kOldestMinorVersion) {
    throw PluginError(kAction, Code::kFailedPrecondition,
                      StrCat("its version is ", version().major_version, ".",
                             version().minor_version, ", and only ",
                             kMajorVersion, ".x from ", kMajorVersion, ".",
                             kOldestMinorVersion, " on is supported"));
  }
  // Without these no other failure could be read or freed.
  Require(c_api::Error_Destroy::kFunction);
  Require(c_api::Error_Message::kFunction);
  Require(c_api::Error_GetCode::kFunction);
}

Plugin::AnyFunction Plugin::Find(const c_api::Function& function) const {
  const void* table = api_;
  size_t size = api_->header.struct_size;
  size_t offset = sizeof(c_api::Api);
  if (function.extension != c_api::Extension_Type::None) {
    const c_api::Extension_Base* extension = api_->header.extension_start;
    while (extension != nullptr && extension->type != function.extension) {
      extension = extension->next;
    }
    if (extension == nullptr) return nullptr;
    table = extension;
    size = extension->struct_size;
    offset = sizeof(c_api::Extension_Base);
  }
  offset += function.slot * sizeof(AnyFunction);
  AnyFunction found = nullptr;
  if (offset + sizeof(found) <= size) {
    std::memcpy(static_cast<void*>(&found),
                static_cast<const char*>(table) + offset, sizeof(found));
  }
  return found;
}

Plugin::AnyFunction Plugin::Require(const c_api::Function& function) const {
  if (const AnyFunction found = Find(function)) return found;
  throw PluginError(
      function.name, Code::kUnimplemented,
      StrCat("the plugin, whose API version is ", version().major_version, ".",
             version().minor_version, ", does not have this function"));
}

void Plugin::Discard(PJRT_Error* error) const {
  if (error == nullptr) return;
  c_api::Error_Destroy args{{}, error};
  Invoke<void>(args);
}

PluginError Plugin::Take(const c_api::Function& function,
                         PJRT_Error* error) const {
  const auto discard = [this](PJRT_Error* spent) { Discard(spent); };
  const std::unique_ptr<PJRT_Error, decltype(discard)> owned(error, discard);
  c_api::Error_GetCode code{{}, error, static_cast<int32_t>(Code::kUnknown)};
  Discard(Invoke(code));
  c_api::Error_Message message{{}, error};
  Invoke<void>(message);
  return PluginError(
      function.name, static_cast<Code>(code.code),
      std::string(std::string_view(message.message, message.message_size)));
}

void Plugin::Report(const std::exception& error) noexcept {
  std::fprintf(stderr, "xla-bridge: %s\n", error.what());
}

}  // namespace xla_bridge::pjrt
