#include <memory>

#include "plugin/dlpack/ledger.h"
#include "plugin/python/bindings.h"
#include "plugin/python/casters.h"
#include "plugin/python/gil.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

// Sees whether any view of a tensor is left, without being one.
struct Watch {
  std::weak_ptr<void> owner;
};

}  // namespace

void BindLedger(nb::module_& m) {
  m.def("enter_in_ledger",
        [](const Tensor& tensor, Tenure tenure, std::string_view lender,
           std::string_view borrower) {
          return EnterInLedger(tensor.View(), tenure, lender, borrower);
        });

  nb::class_<LedgerEntry>(m, "LedgerEntry")
      .def_ro("tenure", &LedgerEntry::tenure)
      .def_ro("lender", &LedgerEntry::lender)
      .def_ro("borrower", &LedgerEntry::borrower);

  nb::class_<LedgerSnapshot>(m, "LedgerSnapshot")
      .def("__init__",
           [](LedgerSnapshot* self) {
             RunQueuedReleases();
             new (self) LedgerSnapshot();
           })
      .def("overlapping",
           [](const LedgerSnapshot& self, const TensorInfo& info) {
             return self.Overlapping(info.Extent());
           });

  nb::class_<Watch>(m, "Watch")
      .def("__init__",
           [](Watch* self, const Tensor& tensor) {
             new (self) Watch{tensor.owner()};
           })
      .def_prop_ro("ended", [](const Watch& self) {
        RunQueuedReleases();
        return self.owner.expired();
      });

  m.def("count_hand_off", [](Action action, int64_t nbytes) {
    CountHandOffs(action, {1, nbytes});
  });
  m.def("stats", [] {
    RunQueuedReleases();
    const Stats stats = GetStats();
    nb::list tallies;
    for (const Tally& tally : stats.by_action) {
      tallies.append(nb::make_tuple(tally.count, tally.nbytes));
    }
    return nb::make_tuple(tallies, stats.live_loans);
  });
}

}  // namespace xla_bridge
