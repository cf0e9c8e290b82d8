// The instructions that compute a value from their operands alone. Values are
// bit patterns in the low bits of a slot; the bits above them are unspecified.
#pragma once

#include <cuda.h>

#include <stdexcept>

#include "tests/doubles/cuda/ptx/program.h"

namespace cudasim::ptx {

// Thrown to end a kernel that would fault on hardware, or that cannot be
// interpreted.
struct Trap : std::runtime_error {
  Trap(CUresult error, const std::string& why)
      : std::runtime_error(why), error(error) {}

  CUresult error;
};

[[noreturn]] void TrapUnknown(const Instruction& instruction);

inline uint64_t LowBits(int count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

// Widens an integer to 64 bits, by its sign if it has one.
uint64_t Extend(uint64_t bits, Type type);

double ToDouble(uint64_t bits, Type type);

// As `cvt` does: a float that is out of an integer's range is clamped to it.
uint64_t Convert(uint64_t bits, Type from, Type to,
                 Rounding rounding = Rounding::kNone, bool saturates = false);

// Computes one lane. `a` to `d` are the source operands, as the PTX manual
// names them.
uint64_t Compute(const Instruction& instruction, uint64_t a, uint64_t b,
                 uint64_t c, uint64_t d);

}  // namespace cudasim::ptx
