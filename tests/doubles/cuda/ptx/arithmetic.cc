#include "tests/doubles/cuda/ptx/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace cudasim::ptx {
namespace {

// Copies the low bytes of a value, and pads with zeros.
template <class To, class From>
To BitCast(From value) {
  To result{};
  std::memcpy(&result, &value, std::min(sizeof result, sizeof value));
  return result;
}

uint64_t FromDouble(double value, Type type) {
  if (type.bits == 64) return BitCast<uint64_t>(value);
  const auto single = BitCast<uint64_t>(static_cast<float>(value));
  if (type.bits == 32) return single;
  if (type.kind == Kind::kFloat)
    return BitCast<uint64_t>(static_cast<_Float16>(value));
  // A bfloat16 is the top half of a float, rounded to the nearest even.
  return std::isnan(value) ? 0x7fff
                           : (single + 0x7fff + ((single >> 16) & 1)) >> 16;
}

double Saturate(double value) { return std::fmin(std::fmax(value, 0), 1); }

double Round(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::kNearest:
      return std::nearbyint(value);
    case Rounding::kZero:
      return std::trunc(value);
    case Rounding::kDown:
      return std::floor(value);
    case Rounding::kUp:
      return std::ceil(value);
    default:
      return value;
  }
}

template <class T>
Outcome Compare(T a, T b) {
  if (a < b) return kLess;
  if (a > b) return kGreater;
  return a == b ? kEqual : kUnordered;
}

// Every float is computed as a double, and rounded by the caller.
double ComputeFloat(const Instruction& instruction, double a, double b,
                    double c) {
  const bool gives_nan = instruction.propagates_nan && std::isunordered(a, b);
  switch (instruction.opcode) {
    case Opcode::kAdd:
    case Opcode::kAtom:
    case Opcode::kRed:
      return a + b;
    case Opcode::kSub:
      return a - b;
    case Opcode::kMul:
      return a * b;
    case Opcode::kDiv:
      return a / b;
    case Opcode::kFma:
    case Opcode::kMad:
      return instruction.type.bits == 64 ? std::fma(a, b, c) : a * b + c;
    case Opcode::kNeg:
      return -a;
    case Opcode::kAbs:
      return std::fabs(a);
    case Opcode::kMin:
      return gives_nan ? NAN : std::fmin(a, b);
    case Opcode::kMax:
      return gives_nan ? NAN : std::fmax(a, b);
    case Opcode::kSqrt:
      return std::sqrt(a);
    case Opcode::kRsqrt:
      return 1 / std::sqrt(a);
    case Opcode::kRcp:
      return 1 / a;
    case Opcode::kEx2:
      return std::exp2(a);
    case Opcode::kLg2:
      return std::log2(a);
    case Opcode::kSin:
      return std::sin(a);
    case Opcode::kCos:
      return std::cos(a);
    case Opcode::kTanh:
      return std::tanh(a);
    case Opcode::kCopysign:
      return std::copysign(b, a);
    default:
      TrapUnknown(instruction);
  }
}

uint64_t Multiply(const Instruction& instruction, uint64_t a, uint64_t b) {
  if (!instruction.high_half) return a * b;
  const Type type = instruction.type;
  if (type.IsSigned()) {
    return (static_cast<__int128>(static_cast<int64_t>(a)) *
            static_cast<int64_t>(b)) >>
           type.bits;
  }
  return (static_cast<unsigned __int128>(a) * b) >> type.bits;
}

// Division never faults on a GPU, and both of these cases would on the host.
uint64_t Divide(uint64_t a, uint64_t b, bool is_signed) {
  if (b == 0) return ~uint64_t{0};
  if (!is_signed) return a / b;
  const auto divisor = static_cast<int64_t>(b);
  return divisor == -1 ? -a : static_cast<int64_t>(a) / divisor;
}

// Each nibble of `selectors` picks one of eight bytes, or spreads that byte's
// sign.
uint64_t PermuteBytes(uint64_t bytes, uint64_t selectors) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const uint64_t byte = (bytes >> (8 * (selectors & 7))) & 0xff;
    result |= ((selectors & 8) ? (byte >> 7) * 0xff : byte) << (8 * i);
  }
  return result;
}

uint64_t ComputeInteger(const Instruction& instruction, uint64_t a, uint64_t b,
                        uint64_t c, uint64_t d) {
  const Type type = instruction.type;
  const auto shift =
      static_cast<uint32_t>(b);  // A count has 32 bits, whatever the type.
  a = Extend(a, type);
  b = Extend(b, type);
  const auto signed_a = static_cast<int64_t>(a);
  const auto order = [&] {
    return type.IsSigned() ? Compare(signed_a, static_cast<int64_t>(b))
                           : Compare(a, b);
  };
  switch (instruction.opcode) {
    case Opcode::kAdd:
    case Opcode::kAtom:
    case Opcode::kRed:
      return a + b;
    case Opcode::kSub:
      return a - b;
    case Opcode::kMul:
      return Multiply(instruction, a, b);
    case Opcode::kMad:
      return Multiply(instruction, a, b) + c;
    case Opcode::kDiv:
      return Divide(a, b, type.IsSigned());
    case Opcode::kRem:
      return a - Divide(a, b, type.IsSigned()) * b;
    case Opcode::kNeg:
      return -a;
    case Opcode::kAbs:
      return signed_a < 0 ? -a : a;
    case Opcode::kMin:
      return order() == kLess ? a : b;
    case Opcode::kMax:
      return order() == kGreater ? a : b;
    case Opcode::kSetp:
      return (order() & instruction.comparison) != 0;
    case Opcode::kAnd:
      return a & b;
    case Opcode::kOr:
      return a | b;
    case Opcode::kXor:
      return a ^ b;
    case Opcode::kNot:
      return ~a;
    case Opcode::kShl:
      return shift >= 64 ? 0 : a << shift;
    case Opcode::kShr:
      if (type.IsSigned()) return signed_a >> std::min(shift, 63U);
      return shift >= 64 ? 0 : a >> shift;
    case Opcode::kShf: {
      const uint64_t pair = (b << 32) | a;
      const uint64_t count =
          instruction.saturates ? std::min<uint32_t>(c, 32) : c & 31;
      return instruction.mode == Mode::kLeft ? (pair << count) >> 32
                                             : pair >> count;
    }
    case Opcode::kBfe: {
      const int length = std::min(static_cast<int>(c & 0xff), 64);
      return length == 0 ? 0 : Extend(a >> (shift & 63), {type.kind, length});
    }
    case Opcode::kBfi: {
      const uint64_t field = LowBits(static_cast<int>(d & 0xff)) << (c & 63);
      return (b & ~field) | ((a << (c & 63)) & field);
    }
    case Opcode::kPopc:
      return __builtin_popcountll(a);
    case Opcode::kClz:
      return a == 0 ? type.bits : __builtin_clzll(a) - (64 - type.bits);
    case Opcode::kPrmt:
      return PermuteBytes((b << 32) | a, c);
    default:
      TrapUnknown(instruction);
  }
}

}  // namespace

void TrapUnknown(const Instruction& instruction) {
  throw Trap(CUDA_ERROR_ILLEGAL_INSTRUCTION,
             "cannot interpret " + instruction.text);
}

uint64_t Extend(uint64_t bits, Type type) {
  if (!type.IsSigned()) return bits & LowBits(type.bits);
  const int unused = 64 - type.bits;
  return static_cast<int64_t>(bits << unused) >> unused;
}

double ToDouble(uint64_t bits, Type type) {
  if (type.bits == 32) return BitCast<float>(bits);
  if (type.bits == 64) return BitCast<double>(bits);
  if (type.kind == Kind::kBfloat) return BitCast<float>(bits << 16);
  return static_cast<float>(BitCast<_Float16>(bits));
}

uint64_t Convert(uint64_t bits, Type from, Type to, Rounding rounding,
                 bool saturates) {
  if (!from.IsFloat()) {
    const uint64_t whole = Extend(bits, from);
    if (!to.IsFloat()) return Extend(whole, to);
    return FromDouble(from.IsSigned()
                          ? static_cast<double>(static_cast<int64_t>(whole))
                          : static_cast<double>(whole),
                      to);
  }
  const double value = Round(ToDouble(bits, from), rounding);
  if (to.IsFloat()) return FromDouble(saturates ? Saturate(value) : value, to);
  if (std::isnan(value)) return 0;
  const long double highest = LowBits(to.IsSigned() ? to.bits - 1 : to.bits);
  const long double lowest = to.IsSigned() ? -highest - 1 : 0;
  return static_cast<__int128>(std::clamp<long double>(value, lowest, highest));
}

uint64_t Compute(const Instruction& instruction, uint64_t a, uint64_t b,
                 uint64_t c, uint64_t d) {
  const Type type = instruction.type;
  if (!type.IsFloat()) return ComputeInteger(instruction, a, b, c, d);
  if (instruction.opcode == Opcode::kSetp) {
    return (Compare(ToDouble(a, type), ToDouble(b, type)) &
            instruction.comparison) != 0;
  }
  const double value = ComputeFloat(instruction, ToDouble(a, type),
                                    ToDouble(b, type), ToDouble(c, type));
  return FromDouble(instruction.saturates ? Saturate(value) : value, type);
}

}  // namespace cudasim::ptx
