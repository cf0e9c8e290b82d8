// The end of a loan on a GPU. A borrower drops its tensor as soon as the last
// kernel that reads it is queued, and the lender must not reuse the memory
// before that kernel has run. Thread-safe and fork-safe.

#ifndef PLUGIN_STREAMS_RELEASE_H_
#define PLUGIN_STREAMS_RELEASE_H_

#include <optional>

#include "plugin/dlpack/tensor.h"
#include "plugin/streams/stream.h"

namespace xla_bridge::streams {

struct DroppedLoan {
  // The lender's export. It is let go as soon as `lender` waits for the reader.
  Owner exported;
  // The stream in whose order the lender reuses memory, if it has one.
  std::optional<Stream> lender;
  // Held until the reader has really passed, for memory that is reused in no
  // stream's order. It may be null.
  Owner held;
};

// Ends `loan` after the work that is on `reader` now, and does not block. While
// either stream is being captured, the whole loan is kept for a later
// ReleaseFinished. If the driver fails, as it does in a forked child and after
// a kernel's fault, the loan is leaked.
void ReleaseAfter(Stream reader, DroppedLoan loan) noexcept;

// Lets go of what is held for readers that have passed. There is no thread that
// does this: every hand-off calls it, and it costs one load if nothing is held.
void ReleaseFinished() noexcept;

// As ReleaseFinished, but first blocks until the readers have passed.
void AwaitReleases();

}  // namespace xla_bridge::streams

#endif  // PLUGIN_STREAMS_RELEASE_H_
