// Conversions between floats of different widths, in the form that conversion.h
// describes. They round to nearest even, and give the bits of NumPy's and
// ml_dtypes' astype on x86-64. They avoid branches so that loops vectorize.

#ifndef PLUGIN_COPY_FLOAT_FORMATS_H_
#define PLUGIN_COPY_FLOAT_FORMATS_H_

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace xla_bridge {

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

// With `?:` the compiler moves float arithmetic under a branch, and then cannot
// vectorize it because it might trap.
inline uint32_t Select(bool condition, uint32_t if_true, uint32_t if_false) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

// Every cast passes through the bits of a float32, so each format has only
// ToFloat32 and FromFloat32. kOverflow is the least float32 magnitude that the
// format turns into kInfinity.
struct Float32 {
  using Bits = uint32_t;
  static constexpr Bits kSign = 0x80000000;
  static constexpr Bits kInfinity = 0x7f800000;
  static constexpr Bits kQuiet = 0x00400000;
  static constexpr int32_t kOverflow = kInfinity;

  static uint32_t ToFloat32(Bits bits) { return bits; }
  static Bits FromFloat32(uint32_t bits) { return bits; }

  // Signed, because SSE2 and AVX2 compare only signed integers.
  static int32_t Magnitude(Bits bits) {
    return static_cast<int32_t>(bits & ~kSign);
  }
  static bool IsNan(Bits bits) { return Magnitude(bits) > kOverflow; }
  static Bits WithoutPayload(Bits bits) {
    return Select(IsNan(bits), (bits & kSign) | kInfinity | kQuiet, bits);
  }
};

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr Bits kInfinity = 0x7f80;
  static constexpr int32_t kOverflow = 0x7f7f8000;

  static uint32_t ToFloat32(Bits bits) { return uint32_t{bits} << 16; }

  // ml_dtypes keeps only the sign of a NaN.
  static Bits FromFloat32(uint32_t bits) {
    bits = Float32::WithoutPayload(bits);
    return static_cast<Bits>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// NumPy keeps as much of a NaN's payload as fits, and unlike the processor it
// leaves a signalling NaN signalling.
struct Float16 {
  using Bits = uint16_t;
  static constexpr Bits kInfinity = 0x7c00;
  static constexpr int32_t kOverflow = 0x477ff000;
  static constexpr uint32_t kRebias = uint32_t{127 - 15} << 23;

  static uint32_t ToFloat32(Bits bits) {
    const int32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13) +
                            Select(magnitude < kInfinity, kRebias, 2 * kRebias);
    const auto subnormal =
        BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    return (uint32_t{bits} & 0x8000) << 16 |
           Select(magnitude < 0x400, subnormal, normal);
  }

  static Bits FromFloat32(uint32_t bits) {
    constexpr int32_t kLeastNormal = 0x38800000;
    const int32_t magnitude = Float32::Magnitude(bits);
    const uint32_t normal =
        (magnitude - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    // Floats from 0.5 up are as far apart as float16's subnormals, so the sum
    // does the rounding.
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) -
        BitCast<uint32_t>(0.5f);
    const uint32_t payload = bits >> 13 & 0x3ff;
    const uint32_t special =
        kInfinity |
        Select(Float32::IsNan(bits), Select(payload == 0, 1, payload), 0);
    const uint32_t finite = Select(magnitude < kLeastNormal, subnormal, normal);
    return static_cast<Bits>((bits >> 16 & 0x8000) |
                             Select(magnitude < kOverflow, finite, special));
  }
};

struct Float64 {
  using Bits = uint64_t;
  static constexpr Bits kInfinity = 0x7ff0000000000000;
  static constexpr int32_t kOverflow = Float32::kOverflow;
  static constexpr Bits kDropped = (Bits{1} << 40) - 1;

  // Only on the way to a 16-bit format, which NumPy and ml_dtypes reach with
  // one rounding. This keeps 13 bits, and sets the last if any later one was
  // set: a float32 holds them exactly, and they round as the whole value does.
  static uint32_t ToFloat32(Bits bits) {
    const Bits kept = (bits | ((bits & kDropped) + kDropped)) & ~kDropped;
    const auto single =
        BitCast<uint32_t>(static_cast<float>(BitCast<double>(kept)));
    // The processor quiets a NaN, which Float16 needs as it was.
    const auto was_signalling = static_cast<uint32_t>(~bits >> 29);
    return single &
           ~Select(Float32::IsNan(single), was_signalling & Float32::kQuiet, 0);
  }

  static Bits FromFloat32(uint32_t bits) {
    return BitCast<Bits>(static_cast<double>(BitCast<float>(bits)));
  }
};

template <typename Source, typename Target>
struct CastFloat {
  using From = typename Source::Bits;
  using To = typename Target::Bits;

  static To Apply(From value) {
    const uint32_t bits = Source::ToFloat32(value);
    if constexpr (kIs<BFloat16, Float16>) {
      // ml_dtypes makes this cast, so the payload goes.
      return Target::FromFloat32(Float32::WithoutPayload(bits));
    } else if constexpr (kIs<Float16, Float64>) {
      // NumPy makes this one in software, so a NaN goes on signalling.
      const To quieted =
          Select(Float32::IsNan(bits), ~bits & Float32::kQuiet, 0);
      return Target::FromFloat32(bits) & ~(quieted << 29);
    } else {
      return Target::FromFloat32(bits);
    }
  }

  // Rounding is no change; becoming infinite is.
  static uint32_t Changes(From value) {
    if constexpr (sizeof(To) > sizeof(From)) return 0;
    // The exponent lies in the top 32 bits, and narrower lanes are quicker.
    constexpr int kShift = sizeof(From) == 8 ? 32 : 0;
    constexpr auto kExponent =
        static_cast<uint32_t>(Source::kInfinity >> kShift);
    const auto top = static_cast<uint32_t>(value >> kShift);
    return static_cast<uint32_t>((top & kExponent) != kExponent) &
           static_cast<uint32_t>(Float32::Magnitude(Source::ToFloat32(value)) >=
                                 Target::kOverflow);
  }

 private:
  template <typename A, typename B>
  static constexpr bool kIs =
      std::is_same_v<Source, A> && std::is_same_v<Target, B>;
};

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_FLOAT_FORMATS_H_
