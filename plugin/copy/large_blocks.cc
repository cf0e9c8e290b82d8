#include "plugin/copy/large_blocks.h"

#include <sys/mman.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "plugin/dlpack/process_wide.h"

namespace xla_bridge {
namespace {

// It is only advice: where a kernel refuses it, nothing but time is lost.
void Advise(ByteRange bytes, int advice) {
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t begin = (bytes.begin + page - 1) & ~(page - 1);
  const uintptr_t end = bytes.end & ~(page - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

// Lets AddressSanitizer treat a spare as freed memory.
void SetPoisoned([[maybe_unused]] ByteRange bytes,
                 [[maybe_unused]] bool poisoned) {
#ifdef __SANITIZE_ADDRESS__
  (poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region)(
      reinterpret_cast<void*>(bytes.begin), bytes.size());
#endif
}

class Block {
 public:
  explicit Block(size_t nbytes)
      : memory_(std::malloc(nbytes + kHugePage), std::free), nbytes_(nbytes) {
    if (memory_ == nullptr) throw std::bad_alloc();
    AdviseHugePages(bytes());
  }

  ByteRange bytes() const {
    const auto address = reinterpret_cast<uintptr_t>(memory_.get());
    const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
    return {begin, begin + nbytes_};
  }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_;
  size_t nbytes_;
};

// Blocks pass between lists, so that a deleter never allocates, and no block is
// freed under the lock.
using Blocks = std::list<Block>;

size_t SizeOf(const Blocks& blocks) {
  size_t nbytes = 0;
  for (const Block& block : blocks) nbytes += block.bytes().size();
  return nbytes;
}

struct Spares {
  std::mutex mutex;
  Blocks blocks;  // The last one freed comes first.
};

// Holds one block, and makes it a spare afterwards.
class Lease {
 public:
  explicit Lease(size_t nbytes) {
    if (TakeSpare(nbytes)) return;
    try {
      held_.emplace_back(nbytes);
    } catch (const std::bad_alloc&) {
      // Spares count against a limit on address space.
      DropSpareBlocks();
      held_.emplace_back(nbytes);
    }
  }

  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ~Lease() {
    if (bytes().size() > kMaxSpareBytes) return;
    Advise(bytes(), MADV_FREE);
    SetPoisoned(bytes(), true);
    Spares& spares = ProcessWide<Spares>();
    const std::lock_guard lock(spares.mutex);
    Blocks& blocks = spares.blocks;
    blocks.splice(blocks.begin(), held_);
    while (blocks.size() > kMaxSpareBlocks || SizeOf(blocks) > kMaxSpareBytes) {
      held_.splice(held_.end(), blocks, std::prev(blocks.end()));
    }
  }

  ByteRange bytes() const { return held_.front().bytes(); }

 private:
  bool TakeSpare(size_t nbytes) {
    Spares& spares = ProcessWide<Spares>();
    const std::lock_guard lock(spares.mutex);
    const auto spare = std::find_if(
        spares.blocks.begin(), spares.blocks.end(), [&](const Block& block) {
          const size_t size = block.bytes().size();
          return size >= nbytes && size - nbytes <= nbytes / 4;
        });
    if (spare == spares.blocks.end()) return false;
    held_.splice(held_.end(), spares.blocks, spare);
    SetPoisoned(bytes(), false);
    return true;
  }

  Blocks held_;
};

}  // namespace

Owner AllocateLargeBlock(size_t nbytes) {
  // One huge page is quicker to fault in than half of it in small ones.
  if (nbytes % kHugePage >= kHugePage / 2) {
    nbytes += kHugePage - nbytes % kHugePage;
  }
  const auto lease = std::make_shared<Lease>(nbytes);
  return Owner(lease, reinterpret_cast<void*>(lease->bytes().begin));
}

size_t DropSpareBlocks() {
  Blocks dropped;
  Spares& spares = ProcessWide<Spares>();
  const std::lock_guard lock(spares.mutex);
  dropped.swap(spares.blocks);
  return SizeOf(dropped);
}

void AdviseHugePages(ByteRange bytes) {
  if (bytes.size() >= kHugePage) Advise(bytes, MADV_HUGEPAGE);
}

}  // namespace xla_bridge
