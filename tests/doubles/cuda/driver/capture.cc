#include "tests/doubles/cuda/driver/capture.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "tests/doubles/cuda/driver/streams.h"
#include "tests/doubles/cuda/driver/trace.h"

// A graph runs its work in the order of capture, which every dependency agrees
// with.
struct CUgraph_st {
  std::vector<cudasim::Work> nodes;
};

struct CUgraphExec_st {
  std::vector<cudasim::Work> nodes;
};

namespace cudasim {

struct Capture {
  cuuint64_t id = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  std::vector<CUstream>
      streams;  // The first began the capture; the others joined.
  std::unique_ptr<CUgraph_st> graph = std::make_unique<CUgraph_st>();
  // A step is a piece of work, or a stream's joining. At the end, the first
  // stream must have waited for every step.
  size_t step_count = 0;
  bool invalidated = false;
};

namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::set<Capture*>& OpenCaptures() {
  static auto* captures = new std::set<Capture*>;
  return *captures;
}

CUresult Invalidate(Capture& capture, CUresult error) {
  Note("INVALIDATED");
  capture.invalidated = true;
  return error;
}

template <class Predicate>
CUresult InvalidateEach(Predicate is_disturbed, CUresult error) {
  CUresult result = CUDA_SUCCESS;
  for (Capture* capture : OpenCaptures()) {
    if (is_disturbed(*capture)) result = Invalidate(*capture, error);
  }
  return result;
}

bool IsLegacy(CUstream stream) {
  return stream == GetState().contexts[stream->device].legacy_stream;
}

// Whether `stream` is a legacy stream that would wait for part of `capture`.
bool DependsImplicitly(CUstream stream, const Capture& capture) {
  return IsLegacy(stream) &&
         std::any_of(capture.streams.begin(), capture.streams.end(),
                     [&](CUstream member) {
                       return member->blocking &&
                              member->device == stream->device;
                     });
}

void AddStep(CapturePoint& point) {
  point.steps.insert(point.capture->step_count++);
}

}  // namespace

CUresult CaptureWork(CUstream stream, Work work) {
  Capture& capture = *stream->captured.capture;
  if (capture.invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  capture.graph->nodes.push_back(std::move(work));
  AddStep(stream->captured);
  return CUDA_SUCCESS;
}

CUresult CaptureWait(CUstream stream, CUevent event) {
  CapturePoint& waiter = stream->captured;
  const CapturePoint& awaited = event->captured;
  if (!awaited.capture)
    return Invalidate(*waiter.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  if (OpenCaptures().count(awaited.capture.get()) == 0)
    return CUDA_ERROR_CAPTURED_EVENT;
  if (IsLegacy(stream))
    return Invalidate(*awaited.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!waiter.capture) {
    waiter.capture = awaited.capture;
    waiter.capture->streams.push_back(stream);
    AddStep(waiter);
  } else if (waiter.capture != awaited.capture) {
    Invalidate(*awaited.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    return Invalidate(*waiter.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  waiter.steps.insert(awaited.steps.begin(), awaited.steps.end());
  return CUDA_SUCCESS;
}

CUresult CheckUnsafeCall() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  const auto forbids = [](const Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  };
  return InvalidateEach(forbids, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult CheckHostMayObserve(const CapturePoint& point) {
  if (!point.capture) return CheckUnsafeCall();
  return Invalidate(*point.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult CheckLegacyStreamUse(CUstream stream) {
  return InvalidateEach(
      [&](const Capture& capture) {
        return DependsImplicitly(stream, capture);
      },
      CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

CUresult CheckDeviceSynchronize(int device) {
  const auto uses_device = [&](const Capture& capture) {
    return std::any_of(
        capture.streams.begin(), capture.streams.end(),
        [&](CUstream member) { return member->device == device; });
  };
  return InvalidateEach(uses_device, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const Call call(__func__);
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  static cuuint64_t last_id = 0;
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  if (CUresult error = Resolve(stream)) return error;
  if (IsLegacy(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (stream->captured.capture) return CUDA_ERROR_ILLEGAL_STATE;
  auto capture = std::make_shared<Capture>();
  capture->id = ++last_id;
  capture->mode = mode;
  capture->thread = std::this_thread::get_id();
  capture->streams = {stream};
  OpenCaptures().insert(capture.get());
  stream->captured.capture = std::move(capture);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  *graph = nullptr;
  if (CUresult error = Resolve(stream)) return error;
  const std::shared_ptr<Capture> capture = stream->captured.capture;
  if (!capture) return CUDA_ERROR_ILLEGAL_STATE;
  if (stream != capture->streams.front())
    return Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      capture->thread != std::this_thread::get_id()) {
    return Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  }
  const bool all_joined = stream->captured.steps.size() == capture->step_count;
  OpenCaptures().erase(capture.get());
  for (CUstream member : capture->streams) member->captured = {};
  if (capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (!all_joined) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  *graph = capture->graph.release();
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status,
                                cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** dependencies,
                                const CUgraphEdgeData** edges,
                                size_t* dependency_count) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  if (CUresult error = Resolve(stream)) return error;
  for (const Capture* capture : OpenCaptures()) {
    // Unlike any other use of the legacy stream, asking does the capture no
    // harm.
    if (DependsImplicitly(stream, *capture))
      return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  const Capture* capture = stream->captured.capture.get();
  if (capture == nullptr) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  }
  *status = capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                 : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (id) *id = capture->id;
  if (graph) *graph = capture->graph.get();
  // Nodes have no handles here, so none can be listed.
  if (dependencies) *dependencies = nullptr;
  if (edges) *edges = nullptr;
  if (dependency_count) *dependency_count = 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const Call call(__func__);
  return cuStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr,
                                nullptr, nullptr);
}

// Only counts the nodes, which is how torch detects an empty graph.
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  const Call call(__func__);
  if (nodes != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  const Lock lock(GetState().mutex);
  *count = graph->nodes.size();
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  const Call call(__func__);
  *executable = new CUgraphExec_st{graph->nodes};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const Call call(__func__);
  return Enqueue(stream, [nodes = executable->nodes] {
    for (const Work& work : nodes) work();
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  const Call call(__func__);
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  const Call call(__func__);
  delete executable;
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace cudasim
