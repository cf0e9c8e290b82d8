// The stand-in's runs: their order, and what they do with donated arguments.

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "tests/doubles/standin.h"

namespace standin {
namespace {

struct State {
  std::mutex launching;                  // Guards the rest.
  std::map<int, PJRT_Event*> last_work;  // By hardware id.
};

State& state = *new State;

// Each donated argument of one run, and the result that reuses it.
using Donations = std::map<size_t, size_t>;

PJRT_Error* CheckArguments(const PJRT_LoadedExecutable_Execute_Args& args,
                           const Donations& donations) {
  for (size_t device = 0; device < args.num_devices; ++device) {
    for (size_t i = 0; i < args.num_args; ++i) {
      PJRT_Buffer* argument = args.argument_lists[device][i];
      if (IsViewOfPinnedMemory(argument)) {
        return NewError(PJRT_Error_Code_INVALID_ARGUMENT,
                        "E1200: an imported argument is in pinned_host memory");
      }
      if (donations.count(i) > 0 && HasExternalReference(argument)) {
        return NewError(
            PJRT_Error_Code_INVALID_ARGUMENT,
            "Donation requested for buffer with external reference");
      }
    }
  }
  return nullptr;
}

}  // namespace

// Work on a device runs in order, as on a stream, and after the call returns.
PJRT_Error* Execute(PJRT_LoadedExecutable_Execute_Args* args) {
  const std::lock_guard one_at_a_time(state.launching);
  for (auto& [id, event] : state.last_work) {
    AwaitAndDestroy(std::exchange(event, nullptr));
  }
  // torch_xla's options are older, and shorter, than the CPU plugin accepts.
  PJRT_ExecuteOptions options{};
  std::memcpy(&options, args->options,
              std::min(args->options->struct_size, sizeof(options)));
  options.struct_size = sizeof(options);

  PJRT_Executable* executable =
      CPU(PJRT_LoadedExecutable_GetExecutable, args->executable).executable;
  const size_t outputs =
      CPU(PJRT_Executable_NumOutputs, executable).num_outputs;
  Donations donations = AliasesOf(executable);
  CPU(PJRT_Executable_Destroy, executable);
  for (size_t i = 0; i < options.num_non_donatable_input_indices; ++i) {
    donations.erase(options.non_donatable_input_indices[i]);
  }
  if (PJRT_Error* refusal = CheckArguments(*args, donations)) return refusal;

  auto inner = *args;
  inner.options = &options;
  PJRT_Error* error = configuration.cpu->PJRT_LoadedExecutable_Execute(&inner);
  if (error != nullptr) return error;
  for (size_t i = 0; outputs > 0 && i < args->num_devices; ++i) {
    for (const auto& [argument, result] : donations) {
      PassViewOn(args->argument_lists[i][argument],
                 args->output_lists[i][result]);
    }
    PJRT_Buffer* output = args->output_lists[i][0];
    state.last_work[HardwareId(CPU(PJRT_Buffer_Device, output).device)] =
        CPU(PJRT_Buffer_ReadyEvent, output).event;
  }
  return nullptr;
}

}  // namespace standin
