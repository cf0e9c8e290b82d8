// The parsed form of the PTX that XLA emits for elementwise, gather, scatter,
// transpose and reduce fusions. Names follow NVIDIA's PTX manual.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace cudasim::ptx {

// clang-format off
enum class Opcode {
  kUnknown, kLd, kSt, kMov, kCvta, kCvt, kAdd, kSub, kMul, kMad, kFma, kDiv,
  kRem, kNeg, kAbs, kMin, kMax, kAnd, kOr, kXor, kNot, kShl, kShr, kShf, kBfe,
  kBfi, kPrmt, kSetp, kSelp, kBra, kRet, kBar, kShfl, kSqrt, kRsqrt, kRcp, kEx2,
  kLg2, kSin, kCos, kTanh, kCopysign, kPopc, kClz, kAtom, kRed,
};
// clang-format on

enum class Kind { kBits, kUnsigned, kSigned, kFloat, kBfloat };

struct Type {
  Kind kind = Kind::kBits;
  int bits = 0;   // Of one lane. Zero stands for no type.
  int lanes = 1;  // Two for a packed pair, such as f16x2.

  bool IsFloat() const { return kind == Kind::kFloat || kind == Kind::kBfloat; }
  bool IsSigned() const { return kind == Kind::kSigned; }
};

// Global addresses are generic ones. The other spaces are numbered from zero.
enum class Space { kGeneric, kParam, kShared, kLocal };

// A comparison is the set of outcomes for which it is true.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// How a conversion rounds to a whole number.
enum class Rounding { kNone, kNearest, kZero, kDown, kUp };

// The modifier that chooses among the forms of one opcode.
enum class Mode {
  kNone,
  kTo,
  kDown,
  kUp,
  kButterfly,
  kIndex,
  kLeft,
  kRight,
  kAdd,
  kCompareAndSwap,
  kWarp
};

struct Instruction {
  Opcode opcode = Opcode::kUnknown;
  Type type;
  Type source_type;  // Of a conversion.
  Space space = Space::kGeneric;
  Mode mode = Mode::kNone;
  Rounding rounding = Rounding::kNone;
  int comparison = 0;
  bool high_half = false;
  bool propagates_nan = false;
  bool saturates = false;
  int guard = -1;  // The slot of the predicate, if there is one.
  bool guard_negated = false;
  std::vector<int> operands;  // Slots, in order. Vectors are flattened.
  bool first_is_vector = false;
  int64_t offset = 0;  // Added to the operand that is an address.
  size_t branch_target = 0;
  std::string text;
};

// A thread keeps registers, literals and symbols' addresses alike in 64-bit
// slots. The special registers come first; all but the last have x, y and z.
enum SpecialSlot {
  kThreadId = 0,
  kBlockId = 3,
  kBlockSize = 6,
  kGridSize = 9,
  kLaneId = 12
};

struct Symbol {
  uint64_t address = 0;
  size_t size = 0;
};

struct Function {
  std::string name;
  std::vector<Instruction> code;
  std::vector<uint64_t> initial_slots;
  std::vector<Symbol> parameters;
  size_t parameter_bytes = 0;
  size_t shared_bytes = 0;
  size_t local_bytes = 0;
  bool threads_cooperate = false;  // Whether it has a barrier or a shuffle.
};

struct Module {
  std::map<std::string, Function> functions;
  std::map<std::string, Symbol> symbols;
  size_t shared_bytes = 0;
};

}  // namespace cudasim::ptx
