#include "plugin/pjrt/event.h"

#include <memory>
#include <utility>

namespace xla_bridge::pjrt {
namespace {

thread_local int callback_depth = 0;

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

void Event::HoldOrAwait(const Owner& owner) const {
  try {
    Hold(owner);
  } catch (const PluginError& error) {
    if (error.code() != Code::kUnimplemented) Plugin::Report(error);
    plugin().CallOrReport(c_api::Event_Await{{}, event_.get()});
  }
}

void DropInCallback(Owner owner) {
  ++callback_depth;
  owner.reset();
  --callback_depth;
}

bool IsInCallback() { return callback_depth > 0; }

}  // namespace xla_bridge::pjrt
