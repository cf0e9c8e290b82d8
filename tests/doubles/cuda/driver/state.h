// The objects behind the driver's handles, and the one lock that guards them.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>

namespace cudasim {

// What a stream runs: a kernel, a copy, a wait or a host function.
using Work = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;

constexpr int kDeviceCount = 2;
constexpr size_t kDeviceBytes = size_t{4} << 30;

struct Capture;

// Where a stream or an event stands in a capture. `capture` is null outside
// one.
struct CapturePoint {
  std::shared_ptr<Capture> capture;
  std::set<size_t> steps;  // The steps of the capture that come before.
};

}  // namespace cudasim

// cuda.h declares these three names, and leaves their contents to the driver.

struct CUctx_st {
  int device = 0;
  std::atomic<bool> active{false};
  CUstream legacy_stream = nullptr;
};

struct CUstream_st {
  int device = 0;
  int priority = 0;
  size_t number = 0;      // Names the stream in a trace.
  bool blocking = false;  // Whether it orders with the legacy stream.
  bool destroyed = false;
  // Counts of work. A "ticket" is a value of `submitted`, and has been reached
  // once `finished` is as large.
  uint64_t submitted = 0;
  uint64_t finished = 0;
  std::deque<cudasim::Work> queue;
  std::condition_variable work_arrived;
  std::condition_variable work_finished;
  cudasim::CapturePoint captured;
};

struct CUevent_st {
  int device = 0;
  CUstream stream = nullptr;  // Null until the event is recorded.
  uint64_t ticket = 0;
  std::chrono::steady_clock::time_point recorded_at;
  cudasim::CapturePoint captured;
};

namespace cudasim {

struct State {
  State();
  CUstream NewStream(int device, bool blocking, int priority);

  std::mutex mutex;
  std::array<CUctx_st, kDeviceCount> contexts;  // Only primary contexts exist.
  // A stream is never freed, since events and queued waits outlive its handle.
  std::set<CUstream> streams;
  // After a kernel faults, every later call on a stream fails, as on hardware.
  std::atomic<CUresult> fault{CUDA_SUCCESS};
};

State& GetState();

// This thread's context, or null.
CUcontext CurrentContext();

// Reports a kernel's fault, which lasts for the rest of the process.
void Fault(CUresult error, const std::string& why);

}  // namespace cudasim
