#include "plugin/python/hand_off/moved_out.h"

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>

#include "plugin/python/casters.h"
#include "plugin/python/gil.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

struct MovedOut {
  Tensor tensor;
  nb::object origin;
};

std::unordered_map<uintptr_t, const MovedOut*>& ByAddress() {
  static auto* const all = new std::unordered_map<uintptr_t, const MovedOut*>;
  return *all;
}

void Release(void* payload) {
  const std::unique_ptr<MovedOut> moved(static_cast<MovedOut*>(payload));
  const auto found = ByAddress().find(moved->tensor.info().address());
  if (found != ByAddress().end() && found->second == moved.get()) {
    ByAddress().erase(found);
  }
}

}  // namespace

Tensor NoteMovedOut(Tensor tensor, nb::object origin) {
  auto* moved = new MovedOut{tensor.View(), std::move(origin)};
  tensor.set_owner(OwnUnderGil(Release, moved));
  if (tensor.info().size() > 0) ByAddress()[tensor.info().address()] = moved;
  return tensor;
}

nb::object FindMovedOut(const TensorInfo& info) {
  const auto found = ByAddress().find(info.address());
  if (found == ByAddress().end()) return nb::none();
  const TensorInfo& known = found->second->tensor.info();
  // Other frameworks forget which of XLA's CPU devices a tensor is on.
  const bool is_there = known.device.device_type == kDLCPU
                            ? info.device.device_type == kDLCPU
                            : info.device == known.device;
  const bool is_same = is_there && info.dtype == known.dtype &&
                       info.shape == known.shape &&
                       (info.strides == known.strides ||
                        (info.IsRowMajor() && known.IsRowMajor()));
  return is_same ? found->second->origin : nb::none();
}

void BindMovedOut(nb::module_& m) {
  m.def("note_moved_out", [](const Tensor& tensor, nb::object origin) {
    return NoteMovedOut(tensor.View(), std::move(origin));
  });
  m.def("find_moved_out", FindMovedOut);
  m.def("forget_moved_out",
        [](const TensorInfo& info) { ByAddress().erase(info.address()); });
}

}  // namespace xla_bridge
