// Casts to and from the 16-bit floats with AVX2 and F16C, for finite results.
// The compiler finds neither the F16C instructions nor the short pack.

#ifndef PLUGIN_COPY_FLOAT_LANES_H_
#define PLUGIN_COPY_FLOAT_LANES_H_

#if defined(__x86_64__)

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "plugin/copy/float_formats.h"

#define XLA_BRIDGE_AVX2_F16C gnu::target("avx2,f16c")

namespace xla_bridge {

// LoadEight returns the bits of eight float32s, and StoreSixteen takes two
// such.
[[XLA_BRIDGE_AVX2_F16C]] inline __m256i LoadEight(Float32 /*format*/,
                                                  const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from));
}

[[XLA_BRIDGE_AVX2_F16C]] inline __m256i LoadEight(BFloat16 /*format*/,
                                                  const std::byte* from) {
  const __m128i bits =
      _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
  return _mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
}

[[XLA_BRIDGE_AVX2_F16C]] inline __m256i LoadEight(Float16 /*format*/,
                                                  const std::byte* from) {
  const __m128i bits =
      _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
  return _mm256_castps_si256(_mm256_cvtph_ps(bits));
}

// Float64::ToFloat32 of four elements.
[[XLA_BRIDGE_AVX2_F16C]] inline __m128 ShortenFour(const std::byte* from) {
  const __m256i dropped = _mm256_set1_epi64x(Float64::kDropped);
  const __m256i bits =
      _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from));
  const __m256i sticky =
      _mm256_add_epi64(_mm256_and_si256(bits, dropped), dropped);
  return _mm256_cvtpd_ps(_mm256_castsi256_pd(
      _mm256_andnot_si256(dropped, _mm256_or_si256(bits, sticky))));
}

[[XLA_BRIDGE_AVX2_F16C]] inline __m256i LoadEight(Float64 /*format*/,
                                                  const std::byte* from) {
  return _mm256_castps_si256(_mm256_set_m128(
      ShortenFour(from + 4 * sizeof(double)), ShortenFour(from)));
}

[[XLA_BRIDGE_AVX2_F16C]] inline void StoreSixteen(Float32 /*format*/,
                                                  std::byte* to, __m256i low,
                                                  __m256i high) {
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(to), low);
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(to) + 1, high);
}

[[XLA_BRIDGE_AVX2_F16C]] inline __m256i RoundToBFloat16(__m256i bits) {
  const __m256i odd =
      _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i half = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
  return _mm256_srli_epi32(_mm256_add_epi32(bits, half), 16);
}

[[XLA_BRIDGE_AVX2_F16C]] inline void StoreSixteen(BFloat16 /*format*/,
                                                  std::byte* to, __m256i low,
                                                  __m256i high) {
  // The pack works within each half of a register, which swaps two quarters.
  const __m256i packed =
      _mm256_packus_epi32(RoundToBFloat16(low), RoundToBFloat16(high));
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(to),
                      _mm256_permute4x64_epi64(packed, 0b11'01'10'00));
}

[[XLA_BRIDGE_AVX2_F16C]] inline void StoreSixteen(Float16 /*format*/,
                                                  std::byte* to, __m256i low,
                                                  __m256i high) {
  _mm_storeu_si128(
      reinterpret_cast<__m128i_u*>(to),
      _mm256_cvtps_ph(_mm256_castsi256_ps(low), _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(
      reinterpret_cast<__m128i_u*>(to) + 1,
      _mm256_cvtps_ph(_mm256_castsi256_ps(high), _MM_FROUND_TO_NEAREST_INT));
}

inline constexpr int64_t kFloatLanes = 16;

// Casts `count` elements, a multiple of kFloatLanes. Returns false if a result
// is not finite. The caller must then cast them again with CastFloat, which
// has the rules for NaNs and tells an overflow from an infinity.
template <typename Source, typename Target>
[[XLA_BRIDGE_AVX2_F16C]] bool CastFiniteFloats(const std::byte* from,
                                               std::byte* to, int64_t count) {
  constexpr int64_t kFromSize = sizeof(typename Source::Bits);
  constexpr int64_t kToSize = sizeof(typename Target::Bits);
  const __m256i magnitude = _mm256_set1_epi32(INT32_MAX);
  __m256i largest = _mm256_setzero_si256();
  for (int64_t i = 0; i < count; i += kFloatLanes) {
    const __m256i low = LoadEight(Source{}, from + i * kFromSize);
    const __m256i high = LoadEight(Source{}, from + (i + 8) * kFromSize);
    largest = _mm256_max_epi32(
        largest, _mm256_max_epi32(_mm256_and_si256(low, magnitude),
                                  _mm256_and_si256(high, magnitude)));
    StoreSixteen(Target{}, to + i * kToSize, low, high);
  }
  const __m256i limit = _mm256_set1_epi32(Target::kOverflow);
  return _mm256_movemask_epi8(_mm256_cmpgt_epi32(limit, largest)) == -1;
}

}  // namespace xla_bridge

#endif  // defined(__x86_64__)

#endif  // PLUGIN_COPY_FLOAT_LANES_H_
