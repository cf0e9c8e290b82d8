#ifndef PLUGIN_DLPACK_PROCESS_WIDE_H_
#define PLUGIN_DLPACK_PROCESS_WIDE_H_

#include <pthread.h>

namespace xla_bridge {

// The one instance of `State`. Its `mutex` is held across a fork, so a child
// finds it whole. Never destroyed: tensors may end while the process exits.
template <typename State>
State& ProcessWide() {
  static State* const state = [] {
    const auto unlock = [] { ProcessWide<State>().mutex.unlock(); };
    auto* created = new State;
    pthread_atfork([] { ProcessWide<State>().mutex.lock(); }, unlock, unlock);
    return created;
  }();
  return *state;
}

}  // namespace xla_bridge

#endif  // PLUGIN_DLPACK_PROCESS_WIDE_H_
