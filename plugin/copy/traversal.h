#ifndef PLUGIN_COPY_TRAVERSAL_H_
#define PLUGIN_COPY_TRAVERSAL_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "plugin/copy/cast_kernel.h"
#include "plugin/copy/copy.h"
#include "plugin/copy/kernels.h"
#include "plugin/dlpack/tensor_info.h"

namespace xla_bridge {

// A visit of every element of a tensor, as the fewest loops around a kernel,
// and cut into tasks that can run in any order.
class Traversal {
 public:
  static Traversal ForCopy(const TensorInfo& source, const TensorInfo& target,
                           const Tuning& tuning);

  // Goes in the order of memory, and visits a broadcast element only once. `to`
  // is the dtype whose conversion is tried.
  static Traversal ForScan(const TensorInfo& source, DType to,
                           const Tuning& tuning);

  int64_t nbytes() const { return nbytes_; }  // That it reads.
  int64_t tasks() const {
    return (blocks_ + blocks_per_task_ - 1) / blocks_per_task_;
  }

  // Runs the tasks from `first` up to `last`. Returns whether it met a value
  // that its conversion changes.
  bool Run(int64_t first, int64_t last) const;

 private:
  // Steps are in bytes.
  struct Loop {
    int64_t count = 1;
    int64_t source_step = 0;
    int64_t target_step = 0;
  };

  Traversal() = default;

  void ChooseKernel(KernelKind kind, DType from, DType to, bool portable);
  // Joins each loop with the one inside it where both step as one.
  void Merge();
  Loop Take(size_t index);
  // Cuts the rows and columns into blocks of about a task.
  void Cut(int64_t itemsize, int64_t least_rows, const Tuning& tuning);

  const std::byte* source_ = nullptr;
  std::byte* target_ = nullptr;
  Kernel kernel_ = nullptr;
  std::optional<CastKernel> cast_;  // Takes the place of a null `kernel_`.
  std::vector<Loop> loops_;         // Outermost first, around the kernel's two.
  Loop rows_;
  Loop columns_;
  int64_t block_rows_ = 1;
  int64_t block_columns_ = INT64_MAX;
  int64_t blocks_ = 0;
  int64_t blocks_per_task_ = 1;
  int64_t nbytes_ = 0;
};

}  // namespace xla_bridge

#endif  // PLUGIN_COPY_TRAVERSAL_H_
