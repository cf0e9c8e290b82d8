#include "plugin/copy/allocation.h"

#include <sys/sysinfo.h>

#include <cstdlib>
#include <new>
#include <utility>

#include "plugin/copy/large_blocks.h"
#include "plugin/dlpack/platform.h"

namespace xla_bridge {
namespace {

constexpr size_t kAlignment = 64;  // XLA's, on the host.

}  // namespace

void CheckAllocatable(int64_t nbytes) {
  static const uint64_t limit = [] {
    struct sysinfo machine{};
    if (sysinfo(&machine) != 0) return UINT64_MAX;
    return uint64_t{machine.totalram + machine.totalswap} * machine.mem_unit;
  }();
  if (static_cast<uint64_t>(nbytes) > limit) throw std::bad_alloc();
}

Tensor Allocate(DType dtype, const Dims& shape) {
  TensorInfo info = MakeInfo(nullptr, kHost, dtype, shape);
  if (info.size() == 0) return Tensor(std::move(info), nullptr);
  CheckAllocatable(info.nbytes());
  const auto nbytes = static_cast<size_t>(info.nbytes());
  // Padding a plain block is several times quicker than posix_memalign.
  Owner owner = nbytes >= kHugePage
                    ? AllocateLargeBlock(nbytes)
                    : Owner(std::malloc(nbytes + kAlignment), std::free);
  if (owner == nullptr) throw std::bad_alloc();
  info.data = static_cast<std::byte*>(owner.get()) +
              (-reinterpret_cast<uintptr_t>(owner.get()) & (kAlignment - 1));
  return Tensor(std::move(info), std::move(owner));
}

}  // namespace xla_bridge
