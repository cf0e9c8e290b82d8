// The one place that decides whether memory is shared.

#ifndef PLUGIN_DLPACK_PLANNER_H_
#define PLUGIN_DLPACK_PLANNER_H_

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plugin/dlpack/dtype.h"
#include "plugin/dlpack/error.h"
#include "plugin/dlpack/tensor_info.h"

namespace xla_bridge {

enum class Action : uint8_t {
  kShare,
  kCopy,      // Within the source's memory.
  kTransfer,  // To other memory, or staged by the source's framework.
  kRefuse,
};

// Why memory is not shared. `Reasons` is a set of them.
enum Reason : uint32_t {
  // Facts that metadata does not show, which the caller reports.
  kUnresolved = 1 << 0,   // The bytes are not the values: a lazy negation, say.
  kNoExport = 1 << 1,     // The source's framework cannot lend this memory.
  kPartitioned = 1 << 2,  // No one buffer holds all of it.
  kAliased = 1 << 3,      // Something else can reach donated memory.
  kBoolBytes = 1 << 4,    // A bool is neither 0 nor 1.
  kOverflow = 1 << 5,     // Narrowing would change a value.
  // What the planner finds.
  kRequested = 1 << 6,
  kStrides = 1 << 7,
  kOrder = 1 << 8,
  kMisaligned = 1 << 9,
  kNarrowing = 1 << 10,
  kReadOnly = 1 << 11,
  kLateReader = 1 << 12,
  kOtherMemory = 1 << 13,
  kNoImport = 1 << 14,
  kNoDType = 1 << 15,
};
using Reasons = uint32_t;

// The strides that a framework can adopt, from the most general to the least.
enum class Layouts : uint8_t { kAny, kNonNegative, kDense, kRowMajor };

// What a framework can adopt in place.
struct Capabilities {
  std::string name;
  // In bytes. No more is asked than the platform's own alignment, and no less
  // than the size of an element.
  int64_t alignment = 1;
  Layouts layouts = Layouts::kAny;
  DTypeSet dtypes;         // What it can hold.
  DTypeSet copied_dtypes;  // Those of them that it can only copy in.
  bool honors_read_only = false;
  bool reads_late = false;  // It reads a loan when a lazy graph runs.
};

// Where one tensor is to go.
struct Destination {
  const Capabilities& capabilities;
  DLDevice device;
  bool narrows = false;  // It cannot hold wide dtypes just now.
  bool imports = true;   // It can adopt foreign memory on this device.
};

enum class Narrow : uint8_t { kCheck, kAllow, kRaise };

// The caller's options.
struct Request {
  std::optional<bool> copy;
  bool donate = false;
  bool row_major = false;
  Narrow narrow = Narrow::kCheck;
};

struct Plan {
  Action action;
  Reasons reasons;
  DType dtype;  // Of the result.
};

// The facts about the elements, of kBoolBytes and kOverflow, that can change
// the plan. The caller finds them out and passes those that hold to MakePlan.
Reasons FactsToScan(const TensorInfo& source, const Destination& to,
                    const Request& request);

Plan MakePlan(const TensorInfo& source, Reasons facts, const Destination& to,
              const Request& request);

// A clause for each of the plan's reasons.
std::vector<std::string> ExplainPlan(const Plan& plan, const TensorInfo& source,
                                     const Destination& to);

// The error for a refused plan. It names `subject`, the cause and the way out.
Error Refusal(const Plan& plan, const TensorInfo& source, const Destination& to,
              const Request& request, std::string_view subject);

}  // namespace xla_bridge

#endif  // PLUGIN_DLPACK_PLANNER_H_
