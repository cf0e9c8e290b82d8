// Stream capture, and the calls that disturb one.
//
// The caller of each function holds the state's lock. A check that fails also
// invalidates the captures that the call disturbed, so that ending them fails.
#pragma once

#include "tests/doubles/cuda/driver/state.h"

namespace cudasim {

// Adds `work` to the graph that `stream` is capturing.
CUresult CaptureWork(CUstream stream, Work work);

// Makes `stream` wait for `event`, where either of them is part of a capture.
CUresult CaptureWait(CUstream stream, CUevent event);

// For what CUDA calls a "potentially unsafe" call, such as an allocation.
// The modes of this thread and of each capture decide whether it is allowed.
CUresult CheckUnsafeCall();

// For a query of, or a host wait for, a stream or an event. That is an unsafe
// call, and in no mode is it allowed on captured work, which never runs.
CUresult CheckHostMayObserve(const CapturePoint& point);

// The legacy stream cannot be used while a blocking stream of its device
// captures.
CUresult CheckLegacyStreamUse(CUstream stream);

// In no mode can a device be synchronized while one of its streams captures.
CUresult CheckDeviceSynchronize(int device);

}  // namespace cudasim
