#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "plugin/python/bindings.h"
#include "plugin/python/casters.h"
#include "plugin/python/gil.h"
#include "plugin/streams/release.h"
#include "plugin/streams/stream.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

using streams::Stream;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// A loan that a borrower has adopted on a GPU.
struct OrderedLoan {
  std::vector<Stream> readers;  // The borrower's streams when it adopted it.
  nb::object current_streams;   // () -> the borrower's streams now.
  streams::DroppedLoan loan;

  // Adds the streams that are current now, on which the borrower has probably
  // used the tensor too. Work on one that is being captured has not run, and
  // runs only if the program keeps the tensor for its graph.
  void AddCurrentStreams() {
    try {
      for (const nb::handle each : current_streams()) {
        const auto stream = nb::cast<Stream>(each);
        if (std::count(readers.begin(), readers.end(), stream) == 0 &&
            streams::IsInUse(stream.device) && !streams::IsCapturing(stream)) {
          readers.push_back(stream);
        }
      }
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(current_streams);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // The driver has failed, which ReleaseAfter is about to find too.
    }
  }

  static void End(void* payload) {
    const streams::KeepCurrentDevice kept;
    const std::unique_ptr<OrderedLoan> self(static_cast<OrderedLoan*>(payload));
    streams::ReleaseFinished();
    self->AddCurrentStreams();
    for (const Stream& reader : self->readers) {
      streams::ReleaseAfter(reader, self->loan);
    }
  }
};

Tensor OrderRelease(const Tensor& tensor, nb::object current_streams,
                    nb::object lender, nb::object held) {
  nb::object readers = current_streams();
  auto loan = std::make_unique<OrderedLoan>();
  loan->readers = nb::cast<std::vector<Stream>>(readers);
  loan->current_streams = std::move(current_streams);
  loan->loan.lender = nb::cast<std::optional<Stream>>(lender);
  if (!held.is_none()) loan->loan.held = OwnObject(std::move(held));
  // The Python objects of the streams keep them from being destroyed.
  loan->loan.exported = std::make_shared<std::pair<Owner, Owner>>(
      OwnObject(nb::make_tuple(readers, lender)), tensor.owner());
  return Tensor(tensor.info(), OwnUnderGil(OrderedLoan::End, loan.release()));
}

struct DeviceKeeper {
  std::optional<streams::KeepCurrentDevice> kept;
};

}  // namespace

void BindStreams(nb::module_& m) {
  m.def("can_order", streams::CanOrder);
  m.def("new_stream",
        [](DLDevice device) { return streams::NewStream(device).handle; });
  m.def("check_not_capturing", streams::CheckNotCapturing);
  m.def("order", streams::Order);
  m.def("synchronize", streams::Synchronize, Unlocked());
  m.def(
      "allocation_of",
      [](DLDevice device,
         uintptr_t address) -> std::optional<std::pair<uintptr_t, uintptr_t>> {
        const auto bytes = streams::AllocationOf(device, address);
        if (!bytes) return std::nullopt;
        return std::pair(bytes->begin, bytes->end);
      });
  m.def("order_release", OrderRelease, nb::arg(), nb::arg(), nb::arg().none(),
        nb::arg().none());
  m.def("await_releases", streams::AwaitReleases, Unlocked());

  nb::class_<streams::Event>(m, "Event")
      .def(nb::init<Stream>())
      .def("precede", &streams::Event::Precede)
      .def("synchronize", &streams::Event::Synchronize, Unlocked());

  nb::class_<DeviceKeeper>(m, "KeepCurrentDevice")
      .def(nb::init<>())
      .def("__enter__", [](DeviceKeeper& self) { self.kept.emplace(); })
      .def("__exit__",
           [](DeviceKeeper& self, const nb::args&) { self.kept.reset(); });
}

}  // namespace xla_bridge
