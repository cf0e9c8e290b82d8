// How XLA lays an array out, and the strides that say the same.

#ifndef PLUGIN_PJRT_LAYOUT_H_
#define PLUGIN_PJRT_LAYOUT_H_

#include <cstddef>
#include <optional>
#include <string_view>

#include "plugin/dlpack/tensor_info.h"
#include "plugin/pjrt/plugin.h"

namespace xla_bridge::pjrt {

struct Layout {
  Dims minor_to_major;  // A permutation of the dimensions.
  bool is_strided;      // False if it is tiled, packed or padded.
};

// Reads XLA's text, such as "{1,0:T(8,128)}". Empty unless it is a layout of
// `rank` dimensions.
std::optional<Layout> ParseLayout(std::string_view text, size_t rank);

// Empty if the plugin does not say.
std::optional<Layout> LayoutOf(const Plugin& plugin, PJRT_Buffer* buffer,
                               size_t rank);

Dims RowMajorOrder(size_t rank);

// PJRT's form of a layout with no tiles. It points into `minor_to_major`.
c_api::Buffer_MemoryLayout UntiledLayout(const Dims& minor_to_major);
c_api::Buffer_MemoryLayout UntiledLayout(Dims&&) = delete;

// Whether both orders put each element of `shape` in the same place.
bool IsSameOrder(const Dims& shape, const Dims& a, const Dims& b);

// In elements.
Dims DenseStrides(const Dims& shape, const Dims& minor_to_major);

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_LAYOUT_H_
