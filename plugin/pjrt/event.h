// PJRT events, and the owners that a plugin's callbacks let go of.

#ifndef PLUGIN_PJRT_EVENT_H_
#define PLUGIN_PJRT_EVENT_H_

#include <chrono>

#include "plugin/dlpack/tensor.h"
#include "plugin/pjrt/plugin.h"

namespace xla_bridge::pjrt {

class Event {
 public:
  // Takes ownership of `event`. A null one counts as ready.
  Event(Plugin plugin, PJRT_Event* event) : event_(event, {plugin}) {}

  bool IsReady() const;

  // Blocks, and throws the error of the work behind the event if it failed.
  void Await() const;

  // Keeps `owner` until the event is ready, even if this object is gone by
  // then. If it throws, it has kept nothing.
  void Hold(Owner owner) const;

  // As Hold, for the event that ends a run or a copy. Blocks instead if the
  // plugin cannot call back.
  void TrackWork(Owner needed) const;

 private:
  const Plugin& plugin() const { return event_.get_deleter().plugin; }

  Unique<PJRT_Event, c_api::Event_Destroy> event_;
};

// Waits for the runs and copies that have been queued on any client. Returns
// whether all have ended. Call it before exit, whose static destructors free
// the code that the CPU plugin is running.
bool AwaitQueuedWork(std::chrono::milliseconds patience);

// Drops `owner` from a plugin's callback.
void DropInCallback(Owner owner);

// Drops `owner`, whose destructor joins a plugin's threads. Inside a callback
// this may be one of them, so a new thread does it.
void DropOffPluginThreads(Owner owner);

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_EVENT_H_
