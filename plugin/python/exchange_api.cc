// DLPack's C exchange API for `xla_bridge.Tensor`, through which a consumer
// takes one with no capsule.

#include <dlpack/dlpack.h>

#include <exception>
#include <utility>

#include "plugin/copy/allocation.h"
#include "plugin/python/bindings.h"
#include "plugin/python/casters.h"

namespace nb = nanobind;

namespace xla_bridge {
namespace {

// Python sets these; see `exchange_api` in xla_bridge/_core.pyi.
nb::handle unwrap;
nb::handle wrap;
nb::handle work_stream;

// Returns 0, or -1 with a Python exception set.
template <typename Body>
int Status(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
  }
  return -1;
}

// It lives as long as `object` does.
const Tensor& TensorOf(void* object) {
  return nb::cast<const Tensor&>(
      unwrap(nb::handle(static_cast<PyObject*>(object))));
}

int AllocateTensor(DLTensor* prototype, DLManagedTensorVersioned** out,
                   void* error_context,
                   void (*set_error)(void*, const char*, const char*)) {
  if (prototype->device.device_type != kDLCPU) {
    set_error(error_context, "BufferError",
              "xla_bridge allocates only on the host.");
    return -1;
  }
  try {
    const Dims shape(prototype->shape, prototype->shape + prototype->ndim);
    *out = Allocate(DType::FromDLPack(prototype->dtype), shape).Export();
    return 0;
  } catch (const std::bad_alloc& error) {
    set_error(error_context, "MemoryError", error.what());
  } catch (const std::exception& error) {
    set_error(error_context, "BufferError", error.what());
  }
  return -1;
}

int ExportTensor(void* object, DLManagedTensorVersioned** out) {
  return Status([&] { *out = TensorOf(object).View().Export(); });
}

int ImportTensor(DLManagedTensorVersioned* managed, void** out) {
  return Status([&] { *out = wrap(Tensor::Adopt(managed)).release().ptr(); });
}

int DescribeTensor(void* object, DLTensor* out) {
  return Status([&] { *out = TensorOf(object).AsDLTensor(); });
}

int CurrentStream(DLDeviceType type, int32_t id, void** out) {
  *out = nullptr;
  if (type == kDLCPU) return 0;
  const nb::gil_scoped_acquire gil;
  return Status([&] {
    *out = reinterpret_cast<void*>(
        nb::cast<intptr_t>(work_stream(DLDevice{type, id})));
  });
}

}  // namespace

void BindExchangeApi(nb::module_& m) {
  m.def("exchange_api",
        [](nb::object to_native, nb::object from_native, nb::object stream) {
          static const DLPackExchangeAPI api{
              {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, nullptr},
              AllocateTensor,
              ExportTensor,
              ImportTensor,
              DescribeTensor,
              CurrentStream};
          unwrap = to_native.release();
          wrap = from_native.release();
          work_stream = stream.release();
          return nb::capsule(&api, "dlpack_exchange_api");
        });
}

}  // namespace xla_bridge
