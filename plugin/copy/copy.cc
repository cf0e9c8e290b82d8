#include "plugin/copy/copy.h"

#include <stdexcept>

#include "plugin/copy/allocation.h"
#include "plugin/copy/conversion.h"
#include "plugin/copy/loop_nest.h"
#include "plugin/dlpack/platform.h"

namespace xla_bridge {
namespace {

// Returns whether a value changed. With kWrite false it only looks.
template <typename Conversion, bool kWrite>
bool Traverse(LoopNest nest, const std::byte* source, std::byte* target) {
  using From = typename Conversion::From;
  using To = typename Conversion::To;
  const Loop row = nest.TakeInnermost();
  decltype(Conversion::Changes(From{})) changed = 0;
  const auto run = [&](int64_t from, int64_t to, int64_t step) {
    auto row_changed = changed;
    for (int64_t i = 0, count = row.count; i < count; ++i) {
      const auto value = Load<From>(source + from + i * step);
      row_changed |= Conversion::Changes(value);
      if constexpr (kWrite) {
        Store(target + to + i * sizeof(To), Conversion::Apply(value));
      }
    }
    changed = row_changed;
  };
  nest.ForEach([&](int64_t from, int64_t to) {
    // A constant step lets the compiler vectorize.
    if (row.source_step == sizeof(From)) {
      run(from, to, sizeof(From));
    } else {
      run(from, to, row.source_step);
    }
  });
  return changed != 0;
}

void CheckOnHost(const TensorInfo& info) {
  CheckHasData(info);
  if (!HostCanRead(info.device)) {
    Throw(ErrorKind::kDevice, "the host cannot read memory on ",
          DeviceName(info.device));
  }
}

}  // namespace

bool CopyInto(const TensorInfo& source, const TensorInfo& target) {
  CheckOnHost(source);
  CheckOnHost(target);
  if (target.shape != source.shape || !target.IsRowMajor() ||
      target.access != Access::kWritable ||
      (target.dtype != source.dtype &&
       target.dtype != source.dtype.Narrowed())) {
    throw std::invalid_argument(
        "The target of a copy does not fit its source.");
  }
  if (source.size() == 0) return true;
  const auto nest = LoopNest::ForCopy(source, target.dtype.itemsize());
  const bool changed = WithConversion(source.dtype, target.dtype, [&](auto c) {
    return Traverse<decltype(c), true>(nest, source.data, target.data);
  });
  return !changed || source.dtype.is_bool();
}

Reasons Scan(const TensorInfo& source, Reasons facts) {
  facts &= source.dtype.is_bool()   ? kBoolBytes
           : source.dtype.is_wide() ? kOverflow
                                    : Reasons{0};
  if (facts == 0 || source.size() == 0) return 0;
  CheckOnHost(source);
  const auto nest = LoopNest::ForScan(source);
  // Overlapping strides can name more elements than any machine could visit.
  const int64_t nbytes = nest.size() * source.dtype.itemsize();
  if (static_cast<size_t>(nbytes) > source.Extent().size()) {
    CheckAllocatable(nbytes);
  }
  const bool changed =
      WithConversion(source.dtype, source.dtype.Narrowed(), [&](auto c) {
        return Traverse<decltype(c), false>(nest, source.data, nullptr);
      });
  return changed ? facts : 0;
}

}  // namespace xla_bridge
