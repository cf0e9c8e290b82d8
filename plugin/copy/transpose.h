// Transposes in vector registers, written with the compiler's vector types so
// that one source serves x86 and Arm.

#ifndef PLUGIN_COPY_TRANSPOSE_H_
#define PLUGIN_COPY_TRANSPOSE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "plugin/copy/cache_lines.h"

namespace xla_bridge {

inline constexpr int64_t kVectorBytes = 16;
using Vector [[gnu::vector_size(kVectorBytes)]] = uint8_t;

// Which byte of a and b, taken together, lands at `position` when the elements
// of their halves that start at `half` are interleaved.
constexpr int ZipSource(size_t position, size_t itemsize, size_t half) {
  const size_t element = position / itemsize;
  return static_cast<int>(element % 2 * kVectorBytes + half +
                          element / 2 * itemsize + position % itemsize);
}

template <size_t kSize, size_t kHalf, size_t... kBytes>
Vector Zip(Vector a, Vector b, std::index_sequence<kBytes...> /*bytes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ZipSource(kBytes, kSize, kHalf)...);
#else
  return __builtin_shuffle(a, b, Vector{ZipSource(kBytes, kSize, kHalf)...});
#endif
}

// A square of as many elements a side as a vector holds. Interleaving row i
// with row i + n/2, log2(n) times over, transposes it.
template <int64_t kSize>
void TransposeSquare(const std::byte* from, int64_t from_step, std::byte* to,
                     int64_t to_step) {
  constexpr int64_t kSide = kVectorBytes / kSize;
  constexpr auto kBytes = std::make_index_sequence<kVectorBytes>();
  Vector rows[kSide];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSide; ++i) {
    std::memcpy(&rows[i], from + i * from_step, kVectorBytes);
  }
  if constexpr (kSide > 1) {
#pragma GCC unroll 4
    for (int64_t round = 1; round < kSide; round *= 2) {
      Vector zipped[kSide];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kSide / 2; ++i) {
        const Vector a = rows[i];
        const Vector b = rows[i + kSide / 2];
        zipped[2 * i] = Zip<kSize, 0>(a, b, kBytes);
        zipped[2 * i + 1] = Zip<kSize, kVectorBytes / 2>(a, b, kBytes);
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < kSide; ++i) rows[i] = zipped[i];
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSide; ++i) {
    std::memcpy(to + i * to_step, &rows[i], kVectorBytes);
  }
}

// Writes the transpose of a `rows` by `columns` matrix of kSize-byte elements.
template <int64_t kSize>
void Transpose(const std::byte* from, int64_t from_step, int64_t rows,
               int64_t columns, std::byte* to, int64_t to_step) {
  constexpr int64_t kSide = kVectorBytes / kSize;
  constexpr int64_t kRowsAhead = 16;
  const int64_t whole_rows = rows - rows % kSide;
  const int64_t whole_columns = columns - columns % kSide;
  for (int64_t row = 0; row < whole_rows; row += kSide) {
    for (int64_t next = row + kRowsAhead;
         next < std::min(rows, row + kRowsAhead + kSide); ++next) {
      PrefetchToRead(from + next * from_step, columns * kSize);
    }
    for (int64_t column = 0; column < whole_columns; column += kSide) {
      TransposeSquare<kSize>(from + row * from_step + column * kSize, from_step,
                             to + column * to_step + row * kSize, to_step);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = row < whole_rows ? whole_columns : 0;
    for (int64_t column = first; column < columns; ++column) {
      std::memcpy(to + column * to_step + row * kSize,
                  from + row * from_step + column * kSize, kSize);
    }
  }
}

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_TRANSPOSE_H_
