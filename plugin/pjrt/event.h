// PJRT events, and the owners that a plugin's callbacks let go of.

#ifndef PLUGIN_PJRT_EVENT_H_
#define PLUGIN_PJRT_EVENT_H_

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

  // As Hold, but blocks instead if the plugin cannot call back.
  void HoldOrAwait(const Owner& owner) const;

 private:
  const Plugin& plugin() const { return event_.get_deleter().plugin; }

  Unique<PJRT_Event, c_api::Event_Destroy> event_;
};

// Drops `owner` from a plugin's callback.
void DropInCallback(Owner owner);

// Whether this thread is inside DropInCallback, and so may be a plugin's own.
bool IsInCallback();

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_EVENT_H_
