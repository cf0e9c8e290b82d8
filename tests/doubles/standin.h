// A PJRT plugin that poses as an accelerator and computes on the CPU plugin.
// standin.py builds and drives it. Each copy of the library is one platform.
//
// It behaves as XLA's GPU client (jaxlib 0.10.2) does in these ways:
// - Donating a buffer with an external reference fails, and leaves it valid.
// - A donated view is reused in place, so its lender is overwritten.
// - The stream for external ready events rotates through four on each device.
// - A view made with a null layout has none, and asking for it aborts.
// - A view of pinned memory is accepted, and every run on it fails with E1200.
// - A view is released with its buffer, even if work on it is still queued.
//
// It cannot model these:
// - There is no driver context, so no call changes the current device.
// - A stream is only a number. The log shows which one a view was given, but no
//   wrong value follows from the wrong one.
// - The CPU plugin writes in place only to row-major memory that is aligned to
//   64 bytes, so any other donated view is copied.

#ifndef TESTS_DOUBLES_STANDIN_H_
#define TESTS_DOUBLES_STANDIN_H_

#include <pjrt_c_api.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

namespace standin {

// Set once, before the first call.
struct Configuration {
  const PJRT_Api* cpu = nullptr;
  std::string platform;
  std::string version;
  std::vector<int> hardware_ids;  // By the CPU plugin's own.
};

inline Configuration& configuration = *new Configuration;

// Calls the CPU plugin where failure would be a fault of the stand-in.
#define CPU(function, ...)                                                   \
  [&] {                                                                      \
    function##_Args call{function##_Args_STRUCT_SIZE, nullptr, __VA_ARGS__}; \
    if (configuration.cpu->function(&call) != nullptr) std::abort();         \
    return call;                                                             \
  }()

// standin.cc: the log, errors and injected faults.
void Log(const char* what, intptr_t first, intptr_t second = 0);
PJRT_Error* NewError(PJRT_Error_Code code, std::string message);
// Ignores a null event, and the error of one that failed.
void AwaitAndDestroy(PJRT_Event* event);

// standin_devices.cc: the platform's name, hardware ids and streams.
int HardwareId(PJRT_Device* device);
void OverrideIdentity(PJRT_Api& api);
void AddStreams(PJRT_Api& api);

// standin_buffers.cc: device pointers, views, layouts and external references.
void OverrideBuffers(PJRT_Api& api);
void SetTiled(bool tiled);
bool HasExternalReference(PJRT_Buffer* buffer);
bool IsViewOfPinnedMemory(PJRT_Buffer* buffer);
// If `donated` was a view that `result` reuses, `result` now releases it.
void PassViewOn(PJRT_Buffer* donated, PJRT_Buffer* result);

// standin_runs.cc: the order of runs, and their donations.
PJRT_Error* Execute(PJRT_LoadedExecutable_Execute_Args* args);

// standin_aliases.cc. Maps each parameter that `executable` takes over to the
// result that reuses its memory.
std::map<size_t, size_t> AliasesOf(PJRT_Executable* executable);

}  // namespace standin

#endif  // TESTS_DOUBLES_STANDIN_H_
