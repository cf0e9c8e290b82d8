// What happens to one element on its way through a copy. Each conversion has
// the types `From` and `To`, `Apply`, and `Changes`, which is nonzero for an
// element whose value Apply does not keep.

#ifndef PLUGIN_COPY_CONVERSION_H_
#define PLUGIN_COPY_CONVERSION_H_

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "plugin/dlpack/dtype.h"

namespace xla_bridge {

template <typename T>
struct Keep {
  using From = T;
  using To = T;
  static To Apply(From value) { return value; }
  static uint8_t Changes(From /*value*/) { return 0; }
};

struct NormalizeBool {
  using From = uint8_t;
  using To = uint8_t;
  static To Apply(From value) { return value != 0 ? 1 : 0; }
  static uint8_t Changes(From value) { return value & 0xfe; }
};

template <typename Wide, typename Narrow>
struct NarrowInteger {
  using From = Wide;
  using To = Narrow;
  static To Apply(From value) { return static_cast<To>(value); }
  static uint64_t Changes(From value) {
    constexpr auto kLowest = uint64_t(Wide{std::numeric_limits<To>::min()});
    return (static_cast<uint64_t>(value) - kLowest) >> 32;
  }
};

// Rounding is no change; becoming infinite is.
struct NarrowFloat {
  using From = double;
  using To = float;
  static To Apply(From value) { return static_cast<To>(value); }
  static uint64_t Changes(From value) {
    constexpr double kRoundsToInfinity = 0x1.ffffffp127;
    const double size = std::fabs(value);
    return static_cast<uint64_t>(size >= kRoundsToInfinity) &
           static_cast<uint64_t>(size <= std::numeric_limits<double>::max());
  }
};

struct NarrowComplex {
  using From = std::array<double, 2>;
  using To = std::array<float, 2>;
  static To Apply(From value) {
    return {NarrowFloat::Apply(value[0]), NarrowFloat::Apply(value[1])};
  }
  static uint64_t Changes(From value) {
    return NarrowFloat::Changes(value[0]) | NarrowFloat::Changes(value[1]);
  }
};

// Elements need not be aligned.
template <typename T>
T Load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void Store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

// Returns `use(conversion)` for the one that turns `from` into `to`.
template <typename Use>
auto WithConversion(DType from, DType to, Use use) {
  if (from.is_bool()) return use(NormalizeBool{});
  if (from != to) {
    switch (from.dlpack().code) {
      case kDLInt:
        return use(NarrowInteger<int64_t, int32_t>{});
      case kDLUInt:
        return use(NarrowInteger<uint64_t, uint32_t>{});
      case kDLFloat:
        return use(NarrowFloat{});
      default:
        return use(NarrowComplex{});
    }
  }
  switch (from.itemsize()) {
    case 1:
      return use(Keep<uint8_t>{});
    case 2:
      return use(Keep<uint16_t>{});
    case 4:
      return use(Keep<uint32_t>{});
    case 8:
      return use(Keep<uint64_t>{});
    default:
      return use(Keep<std::array<uint64_t, 2>>{});
  }
}

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_CONVERSION_H_
