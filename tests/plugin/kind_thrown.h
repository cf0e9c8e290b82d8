#ifndef TESTS_PLUGIN_KIND_THROWN_H_
#define TESTS_PLUGIN_KIND_THROWN_H_

#include <optional>

#include "plugin/dlpack/error.h"

namespace xla_bridge {

// The kind of Error that `call` throws, if it throws one.
template <typename Call>
std::optional<ErrorKind> KindThrown(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

}  // namespace xla_bridge

#endif  // TESTS_PLUGIN_KIND_THROWN_H_
