// What a compiled program takes and returns.
//
// A plugin checks at most the byte size of an argument, and so would read an
// int32[3,2] as the float32[2,3] that it wanted. The C API has no call for a
// parameter's type or for what is donated; the optimized program says both.

#ifndef PLUGIN_PJRT_SIGNATURE_H_
#define PLUGIN_PJRT_SIGNATURE_H_

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "plugin/dlpack/dtype.h"
#include "plugin/dlpack/tensor_info.h"

namespace xla_bridge::pjrt {

struct ArrayType {
  DType dtype;
  Dims shape;
  Dims minor_to_major;
  bool in_host_memory;
};

struct Parameter {
  ArrayType type;
  std::optional<size_t> donated_to;  // The result that takes its memory.
};

struct Signature {
  std::vector<Parameter> parameters;
  std::vector<ArrayType> results;
};

// `format` is that of a PJRT_Program. Throws PluginError if `program` cannot be
// read, and kInvalidTensor unless it takes and returns arrays of static shape.
Signature ParseSignature(std::string_view program, std::string_view format);

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_SIGNATURE_H_
