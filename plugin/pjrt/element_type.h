// Our dtypes in the two numberings that a plugin uses.

#ifndef PLUGIN_PJRT_ELEMENT_TYPE_H_
#define PLUGIN_PJRT_ELEMENT_TYPE_H_

#include <cstdint>
#include <optional>

#include "plugin/dlpack/dtype.h"

namespace xla_bridge::pjrt {

// The dtypes that a plugin of API version 0.`minor_version` knows. It aborts on
// any other.
DTypeSet KnownDTypes(int minor_version);

// The PJRT_Buffer_Type of one of KnownDTypes.
int32_t ToBufferType(DType dtype);

// These are empty for what is not an array of one of our dtypes, such as a
// token or a tuple.
std::optional<DType> FromBufferType(int32_t type);
std::optional<DType> FromPrimitiveType(int64_t type);

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_ELEMENT_TYPE_H_
