// Turns a fuzzer's bytes into the fields of a test case.

#ifndef TESTS_FUZZ_INPUT_H_
#define TESTS_FUZZ_INPUT_H_

#include <cstddef>
#include <cstdint>
#include <utility>

#include "plugin/dlpack/dtype.h"
#include "plugin/dlpack/tensor_info.h"

#ifdef NDEBUG
#error "The fuzz targets check with assert, since libFuzzer needs an abort."
#endif

namespace xla_bridge {

// Holds any product of two 64-bit numbers, so checks do not overflow where the
// code under test might.
using Wide = __int128;

// Gives zeros once the bytes run out.
class Input {
 public:
  Input(const uint8_t* data, size_t size) : next_(data), end_(data + size) {}

  uint8_t Byte() { return next_ < end_ ? *next_++ : 0; }
  bool Flag() { return Byte() % 2 == 1; }
  int Below(int bound) { return Byte() % bound; }  // Of at most 256.

  uint64_t Bits(int bytes) {
    uint64_t bits = 0;
    for (int i = 0; i < bytes; ++i) bits = bits << 8 | Byte();
    return bits;
  }

  // Any number, but mostly a small one or one beside a power of two.
  int64_t Number() {
    const int kind = Below(8);
    if (kind < 4) return Below(5);
    if (kind == 4) return static_cast<int8_t>(Byte());
    if (kind == 5) return static_cast<int64_t>(Bits(8));
    uint64_t bits = uint64_t{1} << Below(64);
    bits += Below(5) - 2;
    return static_cast<int64_t>(kind == 6 ? bits : -bits);
  }

  template <typename T, size_t kCount>
  T OneOf(const T (&choices)[kCount]) {
    return choices[Below(kCount)];
  }

  DType AnyDType() { return DType::At(Below(DType::kCount)); }

  // Strides that are dense in some order of the dimensions, and then perhaps
  // reversed, spread out, repeating or overlapping. `shape` must be small.
  Dims Strides(const Dims& shape) {
    const int rank = static_cast<int>(shape.size());
    Dims order(rank);
    for (int i = 0; i < rank; ++i) {
      order[i] = i;
      std::swap(order[i], order[i - Below(i + 1)]);
    }
    Dims strides(rank);
    int64_t dense = 1;
    bool has_gaps = false;  // Left only once, to keep the span small.
    for (int i = rank - 1; i >= 0; --i) {
      const int64_t step = OneOf({1, 1, 1, 1, 1, 1, -1, -1, 0, 2, -2, 3, 4, 5});
      strides[order[i]] = Below(8) == 7 ? Below(17) - 8 : dense * step;
      dense *= shape[order[i]];
      if (step > 1 && !std::exchange(has_gaps, true)) dense *= step;
    }
    return strides;
  }

 private:
  const uint8_t* next_;
  const uint8_t* end_;
};

}  // namespace xla_bridge

#endif  // TESTS_FUZZ_INPUT_H_
