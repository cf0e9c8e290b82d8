#ifndef PLUGIN_DLPACK_ERROR_H_
#define PLUGIN_DLPACK_ERROR_H_

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace xla_bridge {

// Each kind has an exception class of its own in Python.
enum class ErrorKind : uint8_t {
  kCopyRequired,
  kNarrowing,
  kDevice,
  kInvalidTensor,
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message)
      : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <typename... Parts>
std::string StrCat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Out of line and cold, so that a check costs its caller one branch.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Throw(ErrorKind kind,
                                                  const Parts&... parts) {
  throw Error(kind, StrCat(parts...));
}

}  // namespace xla_bridge

#endif  // PLUGIN_DLPACK_ERROR_H_
