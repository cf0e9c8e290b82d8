#ifndef PLUGIN_COPY_LOOP_NEST_H_
#define PLUGIN_COPY_LOOP_NEST_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "plugin/dlpack/tensor_info.h"

namespace xla_bridge {

// One loop of a traversal. Steps are in bytes.
struct Loop {
  int64_t count;
  int64_t source_step;
  int64_t target_step;
};

// The fewest nested loops that visit a tensor that is not empty, outermost
// first. There is always at least one.
class LoopNest {
 public:
  // Visits in row-major order, for a target of `target_itemsize` elements.
  static LoopNest ForCopy(const TensorInfo& source, int64_t target_itemsize);

  // Visits in the order of memory, and a broadcast element only once.
  static LoopNest ForScan(const TensorInfo& source);

  int64_t size() const;

  // Removes and returns the innermost loop.
  Loop TakeInnermost() { return loops_[--depth_]; }

  // Calls `visit(source_offset, target_offset)` for each iteration.
  template <typename Visit>
  void ForEach(Visit visit) const {
    std::array<int64_t, kMaxRank> index;
    std::fill_n(index.begin(), depth_, 0);
    int64_t source = 0;
    int64_t target = 0;
    for (int level = 0; level >= 0;) {
      visit(source, target);
      for (level = depth_ - 1; level >= 0; --level) {
        const Loop& loop = loops_[level];
        if (++index[level] < loop.count) {
          source += loop.source_step;
          target += loop.target_step;
          break;
        }
        source -= loop.source_step * (loop.count - 1);
        target -= loop.target_step * (loop.count - 1);
        index[level] = 0;
      }
    }
  }

 private:
  // Joins each loop with the one inside it where both step as one.
  void Merge(int64_t itemsize, int64_t target_itemsize);

  std::array<Loop, kMaxRank> loops_;
  int depth_ = 0;
};

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_LOOP_NEST_H_
