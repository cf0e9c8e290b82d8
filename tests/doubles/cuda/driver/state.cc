#include "tests/doubles/cuda/driver/state.h"

#include "tests/doubles/cuda/driver/trace.h"

namespace cudasim {

State::State() {
  for (int device = 0; device < kDeviceCount; ++device) {
    contexts[device].device = device;
    contexts[device].legacy_stream =
        NewStream(device, /*blocking=*/true, /*priority=*/0);
  }
}

CUstream State::NewStream(int device, bool blocking, int priority) {
  auto* stream = new CUstream_st;
  stream->device = device;
  stream->priority = priority;
  stream->number = streams.size();
  stream->blocking = blocking;
  streams.insert(stream);
  return stream;
}

// Never destroyed, because the streams' threads run until the process ends.
State& GetState() {
  static auto* state = new State;
  return *state;
}

void Fault(CUresult error, const std::string& why) {
  WarnOnce("FAULT: " + why);
  GetState().fault = error;
}

}  // namespace cudasim
