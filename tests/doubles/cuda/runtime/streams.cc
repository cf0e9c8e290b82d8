// The runtime's streams, events and graphs.
#include "tests/doubles/cuda/runtime/forward.h"

namespace cudasim {
extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return ForwardInContext(__func__, cuStreamCreate, stream, CU_STREAM_DEFAULT);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return ForwardInContext(__func__, cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags,
                                         int priority) {
  return ForwardInContext(__func__, cuStreamCreateWithPriority, stream, flags,
                          priority);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return ForwardInContext(__func__, cuStreamDestroy, stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return ForwardInContext(__func__, cuStreamGetPriority, stream, priority);
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return ForwardInContext(__func__, cuStreamGetFlags, stream, flags);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return ForwardInContext(__func__, cuStreamQuery, stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return ForwardInContext(__func__, cuStreamSynchronize, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned flags) {
  return ForwardInContext(__func__, cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function,
                               void* data) {
  return ForwardInContext(__func__, cuLaunchHostFunc, stream, function, data);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return ForwardInContext(__func__, cuEventCreate, event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Forward(__func__, cuEventDestroy, event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return ForwardInContext(__func__, cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream,
                                     unsigned /*flags*/) {
  return ForwardInContext(__func__, cuEventRecord, event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Forward(__func__, cuEventQuery, event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return Forward(__func__, cuEventSynchronize, event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start,
                                 cudaEvent_t end) {
  return Forward(__func__, cuEventElapsedTime, milliseconds, start, end);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return Forward(__func__, cuThreadExchangeStreamCaptureMode,
                 reinterpret_cast<CUstreamCaptureMode*>(mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream,
                                   cudaStreamCaptureMode mode) {
  return ForwardInContext(__func__, cuStreamBeginCapture, stream,
                          static_cast<CUstreamCaptureMode>(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return ForwardInContext(__func__, cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  cudaStreamCaptureStatus* status) {
  return ForwardInContext(__func__, cuStreamIsCapturing, stream,
                          reinterpret_cast<CUstreamCaptureStatus*>(status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges,
                                     size_t* dependency_count) {
  return ForwardInContext(
      __func__, cuStreamGetCaptureInfo, stream,
      reinterpret_cast<CUstreamCaptureStatus*>(status),
      reinterpret_cast<cuuint64_t*>(id), graph, dependencies,
      reinterpret_cast<const CUgraphEdgeData**>(edges), dependency_count);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes,
                              size_t* count) {
  return Forward(__func__, cuGraphGetNodes, graph, nodes, count);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable,
                                          cudaGraph_t graph,
                                          unsigned long long flags) {
  return Forward(__func__, cuGraphInstantiateWithFlags, executable, graph,
                 flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return ForwardInContext(__func__, cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return Forward(__func__, cuGraphDestroy, graph);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return Forward(__func__, cuGraphExecDestroy, executable);
}

}  // extern "C"
}  // namespace cudasim
