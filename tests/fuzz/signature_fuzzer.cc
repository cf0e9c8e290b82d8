// A well-formed program reads back as the signature that it was written from.
// Any other bytes are refused, or give a signature that is safe to run with.

#include <algorithm>
#include <cassert>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plugin/dlpack/error.h"
#include "plugin/pjrt/plugin.h"
#include "plugin/pjrt/signature.h"
#include "tests/fuzz/input.h"

namespace xla_bridge::pjrt {
namespace {

// Some values of xla::PrimitiveType.
constexpr std::pair<int, const char*> kTypes[] = {
    {11, "float32"}, {1, "bool"},        {4, "int32"},
    {21, "int4"},    {18, "complex128"}, {16, "bfloat16"}};
constexpr int kTuple = 13;

std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

// Writes an HloModuleProto, in any of the encodings that protobuf allows. A
// `faulty` one puts arbitrary numbers in some fields.
class Writer {
 public:
  Writer(Input& in, bool faulty) : in_(in), faulty_(faulty) {}

  std::string Module(Signature& signature) {
    std::string shapes;
    for (int left = in_.Below(4); left > 0; --left) {
      signature.parameters.push_back({AnyType(), std::nullopt});
      shapes += Child(1, Shape(signature.parameters.back().type));
    }
    const bool is_tuple = in_.Flag();
    std::string result = is_tuple ? Integer(2, kTuple) : "";
    std::string aliases;
    for (int left = is_tuple ? in_.Below(4) : 1; left > 0; --left) {
      const size_t index = signature.results.size();
      const size_t donor = in_.Below(6);
      const bool is_donated = donor < signature.parameters.size() &&
                              !signature.parameters[donor].donated_to;
      signature.results.push_back(is_donated ? signature.parameters[donor].type
                                             : AnyType());
      const std::string shape = Shape(signature.results.back());
      result += is_tuple ? Child(4, shape) : shape;
      if (!is_donated) continue;
      signature.parameters[donor].donated_to = index;
      const Dims path = is_tuple ? Dims{static_cast<int64_t>(index)} : Dims{};
      const std::string output = Integers(1, path);
      aliases += Child(1, output + Integer(2, donor));
    }
    shapes += Child(2, result);
    const std::string module = Child(4, shapes);
    return module + Child(8, aliases);
  }

  std::string Child(int field, const std::string& bytes) {
    return Unknown() + Varint(field << 3 | 2) + Varint(bytes.size()) + bytes;
  }

 private:
  ArrayType AnyType() {
    ArrayType type{DType::FromName(in_.OneOf(kTypes).second),
                   Dims(in_.Below(6)),
                   {},
                   in_.Flag()};
    Dims& order = type.minor_to_major;
    for (int i = 0; i < static_cast<int>(type.shape.size()); ++i) {
      type.shape[i] = in_.OneOf({2, 3, 1, 0, 127, 128, 300});
      order.push_back(i);
      std::swap(order[i], order[in_.Below(i + 1)]);
    }
    return type;
  }

  std::string Shape(const ArrayType& type) {
    std::string bytes;
    for (const auto& [number, name] : kTypes) {
      if (type.dtype == DType::FromName(name)) bytes = Integer(2, number);
    }
    bytes += Integers(3, type.shape);
    bytes += Integers(6, Dims(type.shape.size()));  // None is dynamic.
    const std::string order = Integers(1, type.minor_to_major);
    return bytes + Child(5, order + Integer(8, type.in_host_memory ? 5 : 0));
  }

  std::string Number(uint64_t value) {
    return Varint(faulty_ && in_.Below(16) == 15 ? in_.Number() : value);
  }

  std::string Integer(int field, uint64_t value) {
    return Varint(field << 3) + Number(value);
  }

  std::string Integers(int field, const Dims& values) {
    const bool is_packed = in_.Flag();
    std::string bytes;
    for (const int64_t value : values) {
      bytes += is_packed ? Number(value) : Integer(field, value);
    }
    return is_packed ? Child(field, bytes) : bytes;
  }

  // Sometimes a field that a later XLA might add, of any wire type.
  std::string Unknown() {
    constexpr int kField = 99 << 3;
    switch (in_.Below(16)) {
      case 12:
        return Varint(kField) + Varint(in_.Number());
      case 13:
        return Varint(kField | 1) + std::string(8, '\xff');
      case 14:
        return Varint(kField | 2) + Varint(3) + "\xff\xff\xff";
      case 15:
        return Varint(kField | 5) + std::string(4, '\xff');
      default:
        return "";
    }
  }

  Input& in_;
  bool faulty_;
};

void CheckSame(const ArrayType& read, const ArrayType& written) {
  assert(read.dtype == written.dtype);
  assert(read.shape == written.shape);
  assert(read.minor_to_major == written.minor_to_major);
  assert(read.in_host_memory == written.in_host_memory);
}

void CheckSame(const Signature& read, const Signature& written) {
  assert(read.parameters.size() == written.parameters.size());
  for (size_t i = 0; i < read.parameters.size(); ++i) {
    CheckSame(read.parameters[i].type, written.parameters[i].type);
    assert(read.parameters[i].donated_to == written.parameters[i].donated_to);
  }
  assert(read.results.size() == written.results.size());
  for (size_t i = 0; i < read.results.size(); ++i) {
    CheckSame(read.results[i], written.results[i]);
  }
}

// Buffers get these shapes, and compute sizes and strides from them.
void CheckSafe(const ArrayType& type) {
  assert(type.shape.size() <= kMaxRank);
  Wide elements = 1;
  for (const int64_t extent : type.shape) {
    assert(extent >= 0);
    elements = std::min(elements * extent, Wide{INT64_MAX} + 1);
  }
  assert(elements * type.dtype.itemsize() <= INT64_MAX);
  Dims axes = type.minor_to_major;
  std::sort(axes.begin(), axes.end());
  assert(axes.size() == type.shape.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    assert(axes[i] == static_cast<int64_t>(i));
  }
}

void CheckRefusedOrSafe(std::string_view program, const char* format) {
  // Of the exact size, so that ASan sees a read past the end.
  const std::vector<char> bytes(program.begin(), program.end());
  Signature signature;
  try {
    signature = ParseSignature({bytes.data(), bytes.size()}, format);
  } catch (const PluginError&) {
    return;
  } catch (const Error& error) {
    assert(error.kind() == ErrorKind::kInvalidTensor);
    return;
  }
  for (const ArrayType& result : signature.results) CheckSafe(result);
  // A result keeps one donor's memory alive, so it must not have two.
  std::set<size_t> reused;
  for (const Parameter& parameter : signature.parameters) {
    CheckSafe(parameter.type);
    if (!parameter.donated_to) continue;
    assert(*parameter.donated_to < signature.results.size());
    assert(reused.count(*parameter.donated_to) == 0);
    reused.insert(*parameter.donated_to);
  }
}

}  // namespace
}  // namespace xla_bridge::pjrt

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace xla_bridge;
  using namespace xla_bridge::pjrt;
  Input in(data, size);
  const bool has_config = in.Flag();
  const char* const format = has_config ? "hlo_with_config" : "hlo";
  CheckRefusedOrSafe({reinterpret_cast<const char*>(data), size}, format);

  const bool faulty = in.Flag();
  Writer writer(in, faulty);
  Signature written;
  std::string program = writer.Module(written);
  if (has_config) program = writer.Child(1, program);
  if (!faulty) CheckSame(ParseSignature(program, format), written);

  for (int edits = in.Below(3); edits > 0; --edits) {
    const size_t position = in.Bits(2) % program.size();
    program[position] = static_cast<char>(in.Byte());
  }
  if (in.Below(8) == 7) program.resize(in.Bits(2) % program.size());
  CheckRefusedOrSafe(program, format);
  return 0;
}
