// An event is a stream and a ticket on it, taken when the event is recorded.
#include "tests/doubles/cuda/driver/capture.h"
#include "tests/doubles/cuda/driver/streams.h"
#include "tests/doubles/cuda/driver/trace.h"

namespace cudasim {
namespace {

CUresult CheckHostMayObserveEvent(CUevent event) {
  const CUresult error = CheckHostMayObserve(event->captured);
  return event->captured.capture ? CUDA_ERROR_CAPTURED_EVENT : error;
}

}  // namespace

extern "C" {

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  const Call call(__func__);
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  *event = new CUevent_st;
  (*event)->device = CurrentContext()->device;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  const Call call(__func__);
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  if (CUresult error = ResolveAndOrder(stream)) return error;
  if (event->device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
  event->stream = stream;
  event->ticket = stream->submitted;
  event->recorded_at = std::chrono::steady_clock::now();
  event->captured = stream->captured;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  if (CUresult error = ResolveAndOrder(stream)) return error;
  if (event->stream == nullptr) return CUDA_SUCCESS;
  if (stream->captured.capture || event->captured.capture)
    return CaptureWait(stream, event);
  StreamWait(stream, event->stream, event->ticket);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  if (CUresult error = CheckHostMayObserveEvent(event)) return error;
  if (event->stream && event->stream->finished < event->ticket)
    return CUDA_ERROR_NOT_READY;
  return GetState().fault;
}

CUresult cuEventSynchronize(CUevent event) {
  const Call call(__func__);
  Lock lock(GetState().mutex);
  if (CUresult error = CheckHostMayObserveEvent(event)) return error;
  if (event->stream) HostWait(lock, event->stream, event->ticket);
  return GetState().fault;
}

// Timing is not modelled: this is the time between the two calls to record.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded_at -
                                                           start->recorded_at)
                      .count();
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace cudasim
