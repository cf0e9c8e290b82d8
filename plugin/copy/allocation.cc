#include "plugin/copy/allocation.h"

#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <cstdlib>
#include <new>
#include <utility>

#include "plugin/dlpack/platform.h"

namespace xla_bridge {
namespace {

constexpr size_t kAlignment = 64;  // XLA's, on the host.
constexpr size_t kHugePage = size_t{2} << 20;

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
  auto nbytes = static_cast<size_t>(info.nbytes());
  const size_t alignment = nbytes < kHugePage ? kAlignment : kHugePage;
  // One huge page is quicker to fault in than half of it in small ones.
  if (alignment == kHugePage && nbytes % kHugePage >= kHugePage / 2) {
    nbytes += kHugePage - nbytes % kHugePage;
  }
  // Padding a plain block is several times quicker than posix_memalign.
  void* block = std::malloc(nbytes + alignment);
  if (block == nullptr) throw std::bad_alloc();
  Owner owner(block, std::free);
  info.data = static_cast<std::byte*>(block) +
              (-reinterpret_cast<uintptr_t>(block) & (alignment - 1));
  AdviseHugePages({info.address(), info.address() + nbytes});
  return Tensor(std::move(info), std::move(owner));
}

void AdviseHugePages(ByteRange bytes) {
  if (bytes.size() < kHugePage) return;
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t begin = (bytes.begin + page - 1) & ~(page - 1);
  const uintptr_t end = bytes.end & ~(page - 1);
  // Only advice: a kernel without huge pages refuses it, and nothing is lost.
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace xla_bridge
