#ifndef PLUGIN_PYTHON_INTAKE_H_
#define PLUGIN_PYTHON_INTAKE_H_

#include <nanobind/nanobind.h>

#include <optional>
#include <utility>

#include "plugin/dlpack/tensor.h"
#include "plugin/python/capsule.h"

namespace xla_bridge {

// A framework's way of adopting a tensor on one device.
class Intake {
 public:
  static Intake OfTensors(nanobind::object adopt) {
    return Intake(std::move(adopt), std::nullopt, nullptr);
  }
  static Intake OfCapsules(nanobind::object adopt,
                           const nanobind::args& arguments) {
    return Intake(std::move(adopt),
                  nanobind::borrow<nanobind::tuple>(arguments), nullptr);
  }
  static std::optional<Intake> ByExchange(nanobind::handle type) {
    const DLPackExchangeAPI* api = FindExchangeApi(type);
    if (!api || !api->managed_tensor_to_py_object_no_sync) return std::nullopt;
    return Intake(nanobind::none(), std::nullopt, api);
  }

  nanobind::object Adopt(Tensor tensor) const {
    if (api_ != nullptr) return OfferByExchange(std::move(tensor), *api_);
    if (arguments_) return OfferCapsule(std::move(tensor), adopt_, *arguments_);
    return adopt_(nanobind::cast(std::move(tensor)));
  }

 private:
  Intake(nanobind::object adopt, std::optional<nanobind::tuple> arguments,
         const DLPackExchangeAPI* api)
      : adopt_(std::move(adopt)), arguments_(std::move(arguments)), api_(api) {}

  nanobind::object adopt_;
  std::optional<nanobind::tuple> arguments_;  // Those that follow the capsule.
  const DLPackExchangeAPI* api_;
};

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_INTAKE_H_
