#ifndef TESTS_PLUGIN_CHECK_H_
#define TESTS_PLUGIN_CHECK_H_

#include <cstdio>
#include <cstdlib>
#include <optional>

#include "plugin/dlpack/error.h"

#define CHECK(condition)                                                   \
  do {                                                                     \
    if (!(condition)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                        \
    }                                                                      \
  } while (false)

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

#endif  // TESTS_PLUGIN_CHECK_H_
