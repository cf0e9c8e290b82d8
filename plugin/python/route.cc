// A Route takes trees to one framework: through a Batch as far as that goes,
// and through the general hand-off in Python for the rest.

#include <nanobind/stl/tuple.h>

#include <tuple>
#include <utility>
#include <vector>

#include "plugin/python/batch.h"
#include "plugin/python/bindings.h"
#include "plugin/python/casters.h"
#include "plugin/python/gil.h"
#include "plugin/python/tree.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

class Route {
 public:
  Route(const TypeTable& types, Capabilities capabilities,
        std::vector<Intake> intakes, bool keeps_cpu_ids, bool secures_loans,
        nb::object narrows, nb::object spread, nb::object general)
      : types_(types),
        target_{std::move(capabilities), std::move(intakes), keeps_cpu_ids,
                secures_loans,           std::move(narrows), std::move(spread)},
        general_(std::move(general)) {}

  nb::object HandOff(const nb::object& root, nb::handle device, nb::handle copy,
                     nb::handle donate, nb::handle order,
                     nb::handle narrow) const {
    const Request request = ParseRequest(copy, donate, order, narrow);
    RunQueuedReleases();
    bool plain =
        !request.donate && request.copy != true && !target_.intakes.empty();
    // A lone tensor needs no tree.
    if (plain && types_.Find(root) != nullptr) {
      nb::object result;
      Batch batch(target_, request, device, &root, &result, 1);
      batch.Run(types_);
      if (result.is_valid()) return batch.Commit(), result;
      plain = false;
    }

    Tree tree(root, types_);
    const std::vector<nb::object>& leaves = tree.leaves();
    std::vector<nb::object> results(leaves.size());
    Batch batch(target_, request, device, leaves.data(), results.data(),
                leaves.size());
    if (plain) batch.Run(types_);
    std::vector<size_t> remaining;
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (results[i].is_valid()) continue;
      results[i] = leaves[i];
      if (!IsPlainValue(leaves[i])) remaining.push_back(i);
    }
    nb::object result =
        remaining.empty()
            ? tree.Rebuild(results)
            : general_(nb::cast(tree, nb::rv_policy::copy), results, remaining,
                       device, nb::cast(request, nb::rv_policy::copy));
    batch.Commit();
    return result;
  }

 private:
  const TypeTable& types_;
  Target target_;
  nb::object general_;
};

}  // namespace

void BindRoute(nb::module_& m) {
  nb::class_<Intake>(m, "Intake")
      .def_static("of_tensors", Intake::OfTensors)
      .def_static("of_capsules", Intake::OfCapsules)
      .def_static("by_exchange", Intake::ByExchange)
      .def("adopt", [](const Intake& self, const Tensor& tensor) {
        return self.Adopt(tensor.View());
      });

  nb::class_<Spread>(m, "Spread")
      .def("__init__",
           [](Spread* self,
              const std::vector<std::tuple<int32_t, Dims, Dims>>& blocks,
              nb::object assemble) {
             new (self) Spread{{}, std::move(assemble)};
             for (const auto& [cpu, starts, extents] : blocks) {
               self->blocks.push_back({cpu, starts, extents});
             }
           });

  nb::class_<Route>(m, "Route")
      .def(nb::init<const TypeTable&, Capabilities, std::vector<Intake>, bool,
                    bool, nb::object, nb::object, nb::object>(),
           nb::keep_alive<1, 2>())
      .def("hand_off", &Route::HandOff, nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none());
}

}  // namespace xla_bridge
