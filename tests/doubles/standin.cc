// The entry points of the stand-in, its log, and the errors that it returns.

#include "tests/doubles/standin.h"

#include <dlfcn.h>

#include <array>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>

namespace standin {
namespace {

using Call = PJRT_Error* (*)(void*);
constexpr size_t kFirstCall = offsetof(PJRT_Api, PJRT_Error_Destroy);
constexpr size_t kCalls = (sizeof(PJRT_Api) - kFirstCall) / sizeof(Call);

struct OwnError {
  PJRT_Error_Code code;
  std::string message;
};

struct Fault {
  PJRT_Error_Code code = PJRT_Error_Code_OK;
  int calls_to_spare = 0;
};

struct State {
  PJRT_Api overrides{};
  PJRT_Api api{};

  std::mutex mutex;  // Guards the rest.
  std::string log;
  std::array<Fault, kCalls> faults;
  std::set<const PJRT_Error*> live_errors;
  std::map<const PJRT_Error*, OwnError*> own_errors;
};

State& state = *new State;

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

void OverrideErrors(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) {
    OwnError* own = FindOwn(args->error);
    {
      const std::lock_guard lock(state.mutex);
      state.live_errors.erase(args->error);
      state.own_errors.erase(args->error);
    }
    if (own == nullptr) configuration.cpu->PJRT_Error_Destroy(args);
    delete own;
  };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    const OwnError* own = FindOwn(args->error);
    if (own == nullptr) return configuration.cpu->PJRT_Error_Message(args);
    args->message = own->message.data();
    args->message_size = own->message.size();
  };
  api.PJRT_Error_GetCode = [](PJRT_Error_GetCode_Args* args) -> PJRT_Error* {
    const OwnError* own = FindOwn(args->error);
    if (own == nullptr) return configuration.cpu->PJRT_Error_GetCode(args);
    args->code = own->code;
    return nullptr;
  };
}

}  // namespace

void Log(const char* what, intptr_t first, intptr_t second) {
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

void AwaitAndDestroy(PJRT_Event* event) {
  if (event == nullptr) return;
  PJRT_Event_Await_Args wait{PJRT_Event_Await_Args_STRUCT_SIZE, nullptr, event};
  PJRT_Error_Destroy_Args drop{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr,
                               configuration.cpu->PJRT_Event_Await(&wait)};
  configuration.cpu->PJRT_Error_Destroy(&drop);
  CPU(PJRT_Event_Destroy, event);
}

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const PJRT_Api* GetPjrtApi() { return &state.api; }

EXPORT bool StandInStart(const char* cpu_plugin, const char* platform,
                         const int* hardware_ids, int count) {
  void* library = dlopen(cpu_plugin, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return false;
  configuration.cpu =
      reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  configuration.platform = platform;
  configuration.version = configuration.platform + " stand-in";
  configuration.hardware_ids.assign(hardware_ids, hardware_ids + count);
  state.overrides = *configuration.cpu;
  OverrideIdentity(state.overrides);
  OverrideBuffers(state.overrides);
  state.overrides.PJRT_LoadedExecutable_Execute = Execute;
  state.api = state.overrides;
  InterceptAll(std::make_index_sequence<kCalls>());
  OverrideErrors(state.api);
  if (configuration.platform != "tpu") AddStreams(state.api);
  return true;
}

EXPORT void StandInSetTiled(bool tiled) { SetTiled(tiled); }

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

}  // namespace standin
