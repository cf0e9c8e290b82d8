// Help for the caches where a kernel jumps between rows, which the hardware
// cannot foresee.

#ifndef PLUGIN_COPY_CACHE_LINES_H_
#define PLUGIN_COPY_CACHE_LINES_H_

#include <cstddef>
#include <cstdint>

namespace xla_bridge {

inline constexpr int64_t kCacheLine = 64;

// Into the second level: rows a power of two apart evict each other from the
// first.
inline void PrefetchToRead(const std::byte* begin, int64_t nbytes) {
  for (int64_t i = 0; i < nbytes; i += kCacheLine) {
    __builtin_prefetch(begin + i, /*rw=*/0, /*locality=*/2);
  }
}

// Non-temporal stores would spare this read, but on an EPYC they make a
// transpose twice as slow.
inline void PrefetchToWrite(std::byte* begin, int64_t nbytes) {
  for (int64_t i = 0; i < nbytes; i += kCacheLine) {
    __builtin_prefetch(begin + i, /*rw=*/1);
  }
}

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_CACHE_LINES_H_
