#include "plugin/pjrt/signature.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "plugin/dlpack/error.h"
#include "plugin/dlpack/platform.h"
#include "plugin/pjrt/element_type.h"
#include "plugin/pjrt/layout.h"
#include "plugin/pjrt/plugin.h"

namespace xla_bridge::pjrt {
namespace {

// Field numbers of xla.proto, hlo.proto and xla_data.proto.
constexpr int kModuleWithConfigModule = 1;
constexpr int kModuleProgramShape = 4;
constexpr int kModuleAliases = 8;
constexpr int kAliasesEntries = 1;
constexpr int kAliasOutputIndex = 1;
constexpr int kAliasParameter = 2;
constexpr int kProgramShapeParameters = 1;
constexpr int kProgramShapeResult = 2;
constexpr int kShapeElementType = 2;
constexpr int kShapeDimensions = 3;
constexpr int kShapeTupleShapes = 4;
constexpr int kShapeLayout = 5;
constexpr int kShapeIsDynamic = 6;
constexpr int kLayoutMinorToMajor = 1;
constexpr int kLayoutMemorySpace = 8;

constexpr int64_t kTupleType = 13;
constexpr int64_t kHostMemorySpace = 5;

[[noreturn]] void Unreadable(const std::string& why) {
  throw PluginError("Reading the compiled program", Code::kInternal, why);
}

// A serialized protocol buffer, which it does not own.
class Message {
 public:
  explicit Message(std::string_view bytes = {}) : bytes_(bytes) {}

  std::vector<Message> Children(int field) const {
    std::vector<Message> children;
    Visit(
        field, [](int64_t) {},
        [&](std::string_view bytes) { children.emplace_back(bytes); });
    return children;
  }

  Dims Integers(int field) const {
    Dims values;
    Visit(
        field, [&](int64_t value) { values.push_back(value); },
        [&](std::string_view packed) {
          while (!packed.empty())
            values.push_back(static_cast<int64_t>(TakeVarint(packed)));
        });
    return values;
  }

  // An absent field reads as empty, or as zero.
  Message Child(int field) const {
    const std::vector<Message> children = Children(field);
    return children.empty() ? Message() : children.back();
  }
  int64_t Integer(int field) const {
    const Dims values = Integers(field);
    return values.empty() ? 0 : values.back();
  }

 private:
  enum WireType : uint8_t {
    kVarint = 0,
    kFixed64 = 1,
    kDelimited = 2,
    kFixed32 = 5
  };

  static std::string_view TakeBytes(std::string_view& rest, uint64_t size) {
    if (size > rest.size()) Unreadable("it ends inside a field");
    const std::string_view taken = rest.substr(0, size);
    rest.remove_prefix(size);
    return taken;
  }

  static uint64_t TakeVarint(std::string_view& rest) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(TakeBytes(rest, 1).front());
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    Unreadable("it holds an integer of more than 64 bits");
  }

  template <typename OnInteger, typename OnBytes>
  void Visit(int field, OnInteger on_integer, OnBytes on_bytes) const {
    for (std::string_view rest = bytes_; !rest.empty();) {
      const uint64_t tag = TakeVarint(rest);
      const bool wanted = tag >> 3 == static_cast<uint64_t>(field);
      if (const uint64_t type = tag & 7; type == kVarint) {
        const auto value = static_cast<int64_t>(TakeVarint(rest));
        if (wanted) on_integer(value);
      } else if (type == kDelimited) {
        const uint64_t size = TakeVarint(rest);
        const std::string_view bytes = TakeBytes(rest, size);
        if (wanted) on_bytes(bytes);
      } else if (type == kFixed64 || type == kFixed32) {
        TakeBytes(rest, type == kFixed64 ? 8 : 4);
      } else {
        Unreadable(StrCat("it holds a field of wire type ", type));
      }
    }
  }

  std::string_view bytes_;
};

ArrayType ParseArray(Message shape, const char* role, size_t index) {
  const std::optional<DType> dtype =
      FromPrimitiveType(shape.Integer(kShapeElementType));
  const Dims dynamic = shape.Integers(kShapeIsDynamic);
  if (!dtype || std::count(dynamic.begin(), dynamic.end(), 1) > 0) {
    Throw(ErrorKind::kInvalidTensor, "The program's ", role, " ", index,
          dtype ? " has a dynamic dimension"
                : " is a tuple, a token or of an unknown dtype",
          ". Only arrays of static shape are supported.");
  }
  const Message layout = shape.Child(kShapeLayout);
  ArrayType type{*dtype, shape.Integers(kShapeDimensions),
                 layout.Integers(kLayoutMinorToMajor),
                 layout.Integer(kLayoutMemorySpace) == kHostMemorySpace};
  try {
    MakeInfo(nullptr, kHost, type.dtype, type.shape);
  } catch (const Error& error) {
    Throw(error.kind(), "The program's ", role, " ", index,
          " cannot be a tensor: ", error.what(), ".");
  }
  const Dims axes = RowMajorOrder(type.shape.size());
  Dims& order = type.minor_to_major;
  if (order.empty()) order = axes;
  if (!std::is_permutation(order.begin(), order.end(), axes.begin(),
                           axes.end())) {
    Unreadable(StrCat("its ", role, " ", index, " has the shape ",
                      ToString(type.shape), " and the minor-to-major order ",
                      ToString(order)));
  }
  return type;
}

}  // namespace

Signature ParseSignature(std::string_view program, std::string_view format) {
  if (format != "hlo" && format != "hlo_with_config") {
    Unreadable(StrCat("its format is '", format, "', and not HLO"));
  }
  const Message module = format == "hlo"
                             ? Message(program)
                             : Message(program).Child(kModuleWithConfigModule);
  const Message shapes = module.Child(kModuleProgramShape);
  if (shapes.Children(kProgramShapeResult).empty())
    Unreadable("it has no signature");

  Signature signature;
  for (const Message shape : shapes.Children(kProgramShapeParameters)) {
    signature.parameters.push_back(
        {ParseArray(shape, "parameter", signature.parameters.size()),
         std::nullopt});
  }
  const Message result = shapes.Child(kProgramShapeResult);
  const bool is_tuple = result.Integer(kShapeElementType) == kTupleType;
  for (const Message shape :
       is_tuple ? result.Children(kShapeTupleShapes) : std::vector{result}) {
    signature.results.push_back(
        ParseArray(shape, "result", signature.results.size()));
  }
  std::vector<bool> has_donor(signature.results.size());
  for (const Message alias :
       module.Child(kModuleAliases).Children(kAliasesEntries)) {
    const auto parameter = static_cast<size_t>(alias.Integer(kAliasParameter));
    const auto output = static_cast<size_t>(alias.Integer(kAliasOutputIndex));
    if (parameter >= signature.parameters.size() ||
        output >= signature.results.size()) {
      Unreadable("it aliases a parameter or a result that it does not have");
    }
    if (has_donor[output]) {
      Unreadable(StrCat("it aliases its result ", output, " twice"));
    }
    has_donor[output] = true;
    signature.parameters[parameter].donated_to = output;
  }
  return signature;
}

}  // namespace xla_bridge::pjrt
