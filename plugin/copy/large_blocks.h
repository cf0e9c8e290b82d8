// Memory for large copies. The kernel clears every fresh page, which takes
// longer than the copy that overwrites it, and a data loader asks for the same
// sizes over and over. So the last few freed blocks are kept as spares. The
// kernel may take their pages back whenever it needs them. Thread-safe and
// fork-safe.

#ifndef PLUGIN_COPY_LARGE_BLOCKS_H_
#define PLUGIN_COPY_LARGE_BLOCKS_H_

#include <cstddef>

#include "plugin/dlpack/tensor.h"

namespace xla_bridge {

inline constexpr size_t kHugePage = size_t{2} << 20;

// Enough for a batch of a few tensors, with the next one on its way.
inline constexpr size_t kMaxSpareBlocks = 8;
inline constexpr size_t kMaxSpareBytes = size_t{256} << 20;

// Returns the owner of at least `nbytes`, uninitialized and aligned to a huge
// page, which it points to. Throws std::bad_alloc.
Owner AllocateLargeBlock(size_t nbytes);

// Frees the spares, and returns how many bytes they held.
size_t DropSpareBlocks();

// Asks for huge pages under a large range that is about to be written for the
// first time. Faulting in small pages costs more than the copy itself.
void AdviseHugePages(ByteRange bytes);

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_LARGE_BLOCKS_H_
