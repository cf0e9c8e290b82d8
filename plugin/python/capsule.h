// Tensors to and from Python capsules and DLPack's C exchange API. Everything
// here requires the GIL.

#ifndef PLUGIN_PYTHON_CAPSULE_H_
#define PLUGIN_PYTHON_CAPSULE_H_

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include "plugin/dlpack/tensor.h"

namespace xla_bridge {

// Whether `object` is a DLPack capsule, spent or not.
bool IsDLPackCapsule(nanobind::handle object);

// Validates a capsule and leaves it unconsumed.
TensorInfo DescribeCapsule(nanobind::handle capsule);

// Consumes `capsule` only on success, so a refused capsule stays usable.
Tensor TakeCapsule(nanobind::handle capsule);

nanobind::object ToCapsule(Tensor tensor, bool versioned, bool copied);

// Returns `consumer(capsule, *arguments)` for a legacy capsule of `tensor`. The
// tensor is released once even if the consumer fails, calls the deleter and
// leaves the capsule unconsumed, as jaxlib can.
nanobind::object OfferCapsule(Tensor tensor, nanobind::handle consumer,
                              const nanobind::tuple& arguments);

// The table that `type` offers for our major version, or null.
const DLPackExchangeAPI* FindExchangeApi(nanobind::handle type);

// None of these synchronizes a stream.
TensorInfo DescribeByExchange(const DLPackExchangeAPI& api,
                              nanobind::handle producer);
Tensor TakeByExchange(const DLPackExchangeAPI& api, nanobind::handle producer);
nanobind::object OfferByExchange(Tensor tensor, const DLPackExchangeAPI& api);

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_CAPSULE_H_
