#include "plugin/copy/large_blocks.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <doctest.h>

#include <cstring>

namespace xla_bridge {
namespace {

TEST_CASE("spare is out of bounds until it is reused") {
  void* const first = AllocateLargeBlock(kHugePage).get();
#ifdef __SANITIZE_ADDRESS__
  CHECK(__asan_address_is_poisoned(first) != 0);
#endif
  const Owner second = AllocateLargeBlock(kHugePage);
  CHECK(second.get() == first);
  std::memset(second.get(), 1, kHugePage);
  CHECK(DropSpareBlocks() == 0);
}

}  // namespace
}  // namespace xla_bridge
