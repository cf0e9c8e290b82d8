#include "plugin/pjrt/event.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

namespace xla_bridge::pjrt {
namespace {

// A result is ready a moment before its work has let go of everything, so even
// a program that awaits its results needs exit to wait this long at most.
constexpr std::chrono::seconds kExitPatience{2};

thread_local int callback_depth = 0;
std::atomic<int> queued_work{0};

bool InstallHooks() {
  // A child has none of the threads that would end its parent's work.
  pthread_atfork(nullptr, nullptr, [] { queued_work = 0; });
  return std::atexit([] { AwaitQueuedWork(kExitPatience); }) == 0;
}

// Counts as queued work until it has let go of what the work needs.
class Work {
 public:
  explicit Work(Owner needed) : needed_(std::move(needed)) {
    [[maybe_unused]] static const bool installed = InstallHooks();
    ++queued_work;
  }
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work() {
    needed_.reset();
    --queued_work;
  }

  void Leak() { new Owner(std::move(needed_)); }

 private:
  Owner needed_;
};

struct Held {
  Plugin plugin;
  Owner owner;
};

void OnReady(PJRT_Error* error, void* argument) {
  const std::unique_ptr<Held> held(static_cast<Held*>(argument));
  // The results of failed work carry the same error, and report it when read.
  held->plugin.Discard(error);
  DropInCallback(std::move(held->owner));
}

}  // namespace

bool Event::IsReady() const {
  return !event_ ||
         plugin().Call(c_api::Event_IsReady{{}, event_.get()}).is_ready;
}

void Event::Await() const {
  if (event_) plugin().Call(c_api::Event_Await{{}, event_.get()});
}

void Event::Hold(Owner owner) const {
  if (!event_) return;
  auto held = std::make_unique<Held>(Held{plugin(), std::move(owner)});
  plugin().Call(c_api::Event_OnReady{{}, event_.get(), OnReady, held.get()});
  held.release();  // NOLINT(bugprone-unused-return-value): OnReady has it.
}

void Event::TrackWork(Owner needed) const {
  const Owner work = std::make_shared<Work>(std::move(needed));
  try {
    Hold(work);
  } catch (const PluginError& error) {
    if (error.code() != Code::kUnimplemented) Plugin::Report(error);
    plugin().CallOrReport(c_api::Event_Await{{}, event_.get()});
  }
}

bool AwaitQueuedWork(std::chrono::milliseconds patience) {
  const auto start = std::chrono::steady_clock::now();
  while (queued_work > 0) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (std::chrono::ceil<std::chrono::milliseconds>(waited) > patience)
      return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

void DropInCallback(Owner owner) {
  ++callback_depth;
  owner.reset();
  --callback_depth;
}

void DropOffPluginThreads(Owner owner) {
  if (!owner || callback_depth == 0) return;
  auto* work = new Work(std::move(owner));
  try {
    std::thread([work] { delete work; }).detach();
  } catch (const std::system_error& error) {
    Plugin::Report(error);
    work->Leak();
    delete work;
  }
}

}  // namespace xla_bridge::pjrt
