#include "plugin/pjrt/element_type.h"

#include <string_view>

#include "plugin/dlpack/error.h"

namespace xla_bridge::pjrt {
namespace {

struct Row {
  std::string_view dtype;
  int32_t buffer_type;     // PJRT_Buffer_Type.
  int64_t primitive_type;  // xla::PrimitiveType, which programs use.
  // An API version known to have it. Types were added with no new version.
  int minor_version = 0;
};

constexpr Row kRows[] = {
    {"float32", 11, 11},
    {"bfloat16", 13, 16},
    {"float16", 10, 10},
    {"float64", 12, 12},
    {"bool", 1, 1},
    {"int8", 2, 2},
    {"int16", 3, 3},
    {"int32", 4, 4},
    {"int64", 5, 5},
    {"uint8", 6, 6},
    {"uint16", 7, 7},
    {"uint32", 8, 8},
    {"uint64", 9, 9},
    {"complex64", 14, 15},
    {"complex128", 15, 18},
    {"float8_e5m2", 16, 19},
    {"float8_e4m3fn", 17, 20},
    {"float8_e4m3b11fnuz", 18, 23},
    {"float8_e5m2fnuz", 19, 24},
    {"float8_e4m3fnuz", 20, 25},
    {"int4", 21, 21},
    {"uint4", 22, 22},
    {"int2", 24, 26, 81},
    {"uint2", 25, 27, 81},
    {"float8_e4m3", 26, 28, 81},
    {"float8_e3m4", 27, 29, 81},
    {"float8_e8m0fnu", 28, 33, 81},
    {"float4_e2m1fn", 29, 32, 81},
};

template <typename Number>
std::optional<DType> FindBy(Number Row::* column, Number number) {
  for (const Row& row : kRows) {
    if (row.*column == number) return DType::FromName(row.dtype);
  }
  return std::nullopt;
}

}  // namespace

DTypeSet KnownDTypes(int minor_version) {
  DTypeSet known;
  for (const Row& row : kRows) {
    known[DType::FromName(row.dtype).index()] =
        row.minor_version <= minor_version;
  }
  return known;
}

int32_t ToBufferType(DType dtype) {
  for (const Row& row : kRows) {
    if (row.dtype == dtype.name()) return row.buffer_type;
  }
  Throw(ErrorKind::kInvalidTensor, "pjrt has no dtype ", dtype.name());
}

std::optional<DType> FromBufferType(int32_t type) {
  return FindBy(&Row::buffer_type, type);
}

std::optional<DType> FromPrimitiveType(int64_t type) {
  return FindBy(&Row::primitive_type, type);
}

}  // namespace xla_bridge::pjrt
