// A loaded PJRT plugin, and checked calls into it.

#ifndef PLUGIN_PJRT_PLUGIN_H_
#define PLUGIN_PJRT_PLUGIN_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "plugin/pjrt/c_api_calls.h"
#include "plugin/streams/stream.h"

namespace xla_bridge::pjrt {

// The status codes that we raise or look for. A plugin may return any other.
enum class Code : int32_t {
  kUnknown = 2,
  kInvalidArgument = 3,
  kNotFound = 5,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13,
};

// "INVALID_ARGUMENT".
const char* CodeName(Code code);

// A plugin cannot be loaded, or one of its calls failed.
class PluginError : public std::runtime_error {
 public:
  // `action` is what failed, such as "PJRT_Client_Compile".
  PluginError(std::string_view action, Code code, const std::string& message);

  Code code() const { return code_; }
  // The cause alone, in the plugin's words if they are the plugin's.
  const char* message() const { return message_.what(); }

 private:
  Code code_;
  std::runtime_error
      message_;  // Unlike a string, it is copied without throwing.
};

// A pointer to a plugin's table of functions. A plugin is never unloaded, since
// its threads and its thread-local destructors outlive its clients.
class Plugin {
 public:
  // Opens the library, and initializes it once in the life of the process.
  static Plugin Load(const std::string& path);

  // For a plugin that other code has loaded and initialized.
  explicit Plugin(const PJRT_Api* api);

  const PJRT_Api* api() const {
    return reinterpret_cast<const PJRT_Api*>(api_);
  }
  const c_api::Api_Version& version() const { return api_->pjrt_api_version; }

  // Returns `args` as the function left them. Throws PluginError.
  template <typename Args>
  Args Call(Args args) const {
    if (PJRT_Error* error = Invoke(args)) throw Take(Args::kFunction, error);
    return args;
  }

  // As Call, for a function that a plugin is free to leave unimplemented.
  template <typename Args>
  std::optional<Args> CallIfImplemented(Args args) const {
    if (Find(Args::kFunction) == nullptr) return std::nullopt;
    try {
      return Call(args);
    } catch (const PluginError& error) {
      if (error.code() != Code::kUnimplemented) throw;
      return std::nullopt;
    }
  }

  // As Call, for destructors: a failure goes to standard error.
  template <typename Args>
  void CallOrReport(Args args) const noexcept {
    try {
      Call(args);
    } catch (const std::exception& error) {
      Report(error);
    }
  }

  // Frees an error unread. It may be null.
  void Discard(PJRT_Error* error) const;

  static void Report(const std::exception& error) noexcept;

 private:
  using AnyFunction = void (*)();

  // Null if the plugin's table ends before `function`, or has a hole there.
  AnyFunction Find(const c_api::Function& function) const;
  AnyFunction Require(const c_api::Function& function) const;

  template <typename Result = PJRT_Error*, typename Args>
  Result Invoke(Args& args) const {
    args.header.struct_size = sizeof(Args);
    const AnyFunction function = Require(Args::kFunction);
    const streams::KeepCurrentDevice kept;
    try {
      return reinterpret_cast<Result (*)(Args*)>(function)(&args);
    } catch (const std::exception& error) {
      // XLA's CPU plugin lets one escape for an option of the wrong type.
      throw PluginError(
          Args::kFunction.name, Code::kUnknown,
          std::string("the plugin threw a C++ exception: ") + error.what());
    }
  }

  // Frees `error`, and returns what it said.
  PluginError Take(const c_api::Function& function, PJRT_Error* error) const;

  const c_api::Api* api_;
};

// Destroys an object of a plugin with the function whose arguments are `Args`.
template <typename Args>
struct Destroyer {
  Plugin plugin;

  template <typename Object>
  void operator()(Object* object) const {
    plugin.CallOrReport(Args{{}, object});
  }
};

template <typename Object, typename DestroyArgs>
using Unique = std::unique_ptr<Object, Destroyer<DestroyArgs>>;

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_PLUGIN_H_
