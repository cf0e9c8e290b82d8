#include "plugin/pjrt/layout.h"

#include <algorithm>
#include <charconv>
#include <memory>
#include <numeric>
#include <system_error>
#include <utility>

namespace xla_bridge::pjrt {
namespace {

std::optional<Layout> Checked(Layout layout, size_t rank) {
  const Dims all = RowMajorOrder(rank);
  const Dims& order = layout.minor_to_major;
  if (!std::is_permutation(order.begin(), order.end(), all.begin(),
                           all.end())) {
    return std::nullopt;
  }
  return layout;
}

// "S(1)" only says which memory holds the array. Any other attribute, known to
// us or not, may move its elements.
bool KeepsElementsInPlace(std::string_view attributes) {
  return attributes.empty() || (attributes.substr(0, 2) == "S(" &&
                                attributes.find(')') == attributes.size() - 1);
}

}  // namespace

std::optional<Layout> ParseLayout(std::string_view text, size_t rank) {
  if (text.size() < 2 || text.front() != '{' || text.back() != '}')
    return std::nullopt;
  text = text.substr(1, text.size() - 2);
  const size_t colon = std::min(text.find(':'), text.size());
  Layout layout{
      {}, KeepsElementsInPlace(text.substr(std::min(colon + 1, text.size())))};
  const char* const end = text.data() + colon;
  for (const char* next = text.data(); next != end;) {
    if (!layout.minor_to_major.empty() && *next++ != ',') return std::nullopt;
    int64_t axis = 0;
    const auto parsed = std::from_chars(next, end, axis);
    if (parsed.ec != std::errc()) return std::nullopt;
    layout.minor_to_major.push_back(axis);
    next = parsed.ptr;
  }
  return Checked(std::move(layout), rank);
}

std::optional<Layout> LayoutOf(const Plugin& plugin, PJRT_Buffer* buffer,
                               size_t rank) {
  if (const auto found = plugin.CallIfImplemented(
          c_api::Layouts_PJRT_Buffer_MemoryLayout{{}, buffer})) {
    const Unique<PJRT_Layouts_MemoryLayout, c_api::Layouts_MemoryLayout_Destroy>
        layout(found->layout, {plugin});
    const auto text =
        plugin.Call(c_api::Layouts_MemoryLayout_Serialize{{}, layout.get()});
    const std::unique_ptr<PJRT_Layouts_SerializedLayout,
                          decltype(text.serialized_layout_deleter)>
        backing(text.serialized_layout, text.serialized_layout_deleter);
    return ParseLayout({text.serialized_bytes, text.serialized_bytes_size},
                       rank);
  }
  // The extension's deprecated forerunner.
  const auto found =
      plugin.CallIfImplemented(c_api::Buffer_GetMemoryLayout{{}, buffer});
  if (!found || found->layout.type != c_api::Buffer_MemoryLayout_Type::Tiled)
    return std::nullopt;
  const c_api::Buffer_MemoryLayout_Tiled& tiled = found->layout.tiled;
  return Checked({Dims(tiled.minor_to_major,
                       tiled.minor_to_major + tiled.minor_to_major_size),
                  tiled.num_tiles == 0},
                 rank);
}

Dims RowMajorOrder(size_t rank) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::reverse(order.begin(), order.end());
  return order;
}

c_api::Buffer_MemoryLayout UntiledLayout(const Dims& minor_to_major) {
  c_api::Buffer_MemoryLayout layout;
  layout.tiled.minor_to_major = minor_to_major.data();
  layout.tiled.minor_to_major_size = minor_to_major.size();
  return layout;
}

bool IsSameOrder(const Dims& shape, const Dims& a, const Dims& b) {
  if (a == b || std::count(shape.begin(), shape.end(), 0) > 0) return true;
  const auto stepped = [&](const Dims& order) {
    Dims axes;
    for (const int64_t axis : order) {
      if (static_cast<size_t>(axis) >= shape.size() || shape[axis] != 1) {
        axes.push_back(axis);
      }
    }
    return axes;
  };
  return stepped(a) == stepped(b);
}

Dims DenseStrides(const Dims& shape, const Dims& minor_to_major) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (const int64_t axis : minor_to_major) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

}  // namespace xla_bridge::pjrt
