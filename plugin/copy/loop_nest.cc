#include "plugin/copy/loop_nest.h"

#include <cstdlib>

namespace xla_bridge {

LoopNest LoopNest::ForCopy(const TensorInfo& source, int64_t target_itemsize) {
  LoopNest nest;
  const int64_t itemsize = source.dtype.itemsize();
  int64_t target_step = source.size() * target_itemsize;
  for (int i = 0; i < source.rank(); ++i) {
    if (source.shape[i] == 1) continue;
    target_step /= source.shape[i];
    nest.loops_[nest.depth_++] = {source.shape[i], source.strides[i] * itemsize,
                                  target_step};
  }
  nest.Merge(itemsize, target_itemsize);
  return nest;
}

LoopNest LoopNest::ForScan(const TensorInfo& source) {
  LoopNest nest;
  const int64_t itemsize = source.dtype.itemsize();
  for (int i = 0; i < source.rank(); ++i) {
    if (source.shape[i] == 1 || source.strides[i] == 0) continue;
    nest.loops_[nest.depth_++] = {source.shape[i], source.strides[i] * itemsize,
                                  0};
  }
  std::sort(nest.loops_.begin(), nest.loops_.begin() + nest.depth_,
            [](const Loop& a, const Loop& b) {
              return std::abs(a.source_step) > std::abs(b.source_step);
            });
  nest.Merge(itemsize, 0);
  return nest;
}

int64_t LoopNest::size() const {
  int64_t count = 1;
  for (int i = 0; i < depth_; ++i) count *= loops_[i].count;
  return count;
}

void LoopNest::Merge(int64_t itemsize, int64_t target_itemsize) {
  if (depth_ == 0) loops_[depth_++] = {1, itemsize, target_itemsize};
  int last = 0;
  for (int i = 1; i < depth_; ++i) {
    const Loop inner = loops_[i];
    int64_t sweep = 0;
    if (!__builtin_mul_overflow(inner.source_step, inner.count, &sweep) &&
        sweep == loops_[last].source_step) {
      loops_[last] = {loops_[last].count * inner.count, inner.source_step,
                      inner.target_step};
    } else {
      loops_[++last] = inner;
    }
  }
  depth_ = last + 1;
}

}  // namespace xla_bridge
