#include "plugin/python/gil.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "plugin/streams/release.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

// How long exit waits for a release or a call that another thread has begun.
constexpr std::chrono::seconds kExitPatience{10};

thread_local int own_calls = 0;  // This thread's live DelaysExit objects.

struct Release {
  void (*function)(void*);
  void* payload;

  // A deleter may run Python code, which a pending exception would derail.
  void Run() const {
    if (PyErr_Occurred() == nullptr) return function(payload);
    const nb::error_scope pending;
    function(payload);
  }
};

struct State {
  std::mutex mutex;
  std::vector<Release> queue;  // Guarded by `mutex`.
  std::atomic<bool> any_queued{false};
  std::atomic<int> in_progress{0};
  std::atomic<int> calls{0};
  std::atomic<bool> exiting{false};
  std::thread::id exiting_thread;  // Written before `exiting`.
};

// Never destroyed: workers may drop owners after the interpreter is gone.
State& GetState() {
  static auto* const state = new State;
  return *state;
}

void RunWithGil(Release release) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  release.Run();
  PyGILState_Release(gil);
}

void Enqueue(Release release) {
  State& state = GetState();
  {
    const std::lock_guard lock(state.mutex);
    state.queue.push_back(release);
    if (state.any_queued.exchange(true)) return;
  }
  // If Python's own queue is full, the next hand-off runs ours.
  Py_AddPendingCall([](void*) { return RunQueuedReleases(), 0; }, nullptr);
}

void Dispatch(Release release) {
  State& state = GetState();
  ++state.in_progress;
  if (state.exiting) {
    // Asking for the GIL now would end any other thread mid-destructor.
    if (std::this_thread::get_id() == state.exiting_thread &&
        Py_IsInitialized() != 0) {
      RunWithGil(release);
    }
  } else if (PyGILState_GetThisThreadState() != nullptr) {
    RunWithGil(release);
  } else {
    Enqueue(release);
  }
  --state.in_progress;
}

void AtExit() {
  State& state = GetState();
  state.exiting_thread = std::this_thread::get_id();
  state.exiting = true;
  {
    const nb::gil_scoped_release unlocked;
    const auto deadline = std::chrono::steady_clock::now() + kExitPatience;
    while ((state.in_progress > 0 || state.calls > own_calls) &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
  RunQueuedReleases();
}

class GilOwner {
 public:
  explicit GilOwner(Release release) : release_(release) {}
  GilOwner(const GilOwner&) = delete;
  GilOwner& operator=(const GilOwner&) = delete;
  ~GilOwner() { Dispatch(release_); }

 private:
  Release release_;
};

}  // namespace

Owner OwnUnderGil(void (*release)(void*), void* payload) {
  return std::make_shared<GilOwner>(Release{release, payload});
}

Owner OwnObject(nb::object object) {
  Owner owner =
      OwnUnderGil([](void* held) { Py_DECREF(static_cast<PyObject*>(held)); },
                  object.ptr());
  object.release();
  return owner;
}

void RunQueuedReleases() {
  streams::ReleaseFinished();
  State& state = GetState();
  if (!state.any_queued.load(std::memory_order_relaxed)) return;
  std::vector<Release> queue;
  {
    const std::lock_guard lock(state.mutex);
    queue.swap(state.queue);
    state.any_queued = false;
  }
  for (const Release& release : queue) release.Run();
}

DelaysExit::DelaysExit() {
  State& state = GetState();
  if (state.exiting && own_calls == 0 &&
      std::this_thread::get_id() != state.exiting_thread) {
    PyErr_SetNone(PyExc_SystemExit);
    throw nb::python_error();
  }
  ++own_calls;
  ++state.calls;
}

DelaysExit::~DelaysExit() {
  --own_calls;
  --GetState().calls;
}

ReleaseGilFor::~ReleaseGilFor() {
  // Exit has run out of patience with this thread, which now just waits for it.
  const State& state = GetState();
  while (released_ && state.exiting && Py_IsInitialized() == 0 &&
         std::this_thread::get_id() != state.exiting_thread) {
    std::this_thread::sleep_for(kExitPatience);
  }
}

void InstallReleaseHooks() {
  pthread_atfork([] { GetState().mutex.lock(); },
                 [] { GetState().mutex.unlock(); },
                 [] {
                   GetState().mutex.unlock();
                   GetState().in_progress = 0;  // Those threads are gone.
                   GetState().calls = own_calls;
                 });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(AtExit));
}

}  // namespace xla_bridge
