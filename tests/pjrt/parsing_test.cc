// What the library reads from a plugin: layouts as text, programs as protos.

#include <doctest.h>

#include <string>

#include "plugin/pjrt/layout.h"
#include "plugin/pjrt/signature.h"
#include "tests/plugin/kind_thrown.h"

namespace xla_bridge::pjrt {
namespace {

TEST_CASE("only plain layouts are strided") {
  for (const char* text : {"{0,1}", "{0,1:S(5)}"}) {
    const std::optional<Layout> layout = ParseLayout(text, 2);
    REQUIRE(layout);
    CHECK(layout->is_strided);
    CHECK(layout->minor_to_major == (Dims{0, 1}));
  }
  for (const char* text : {"{1,0:T(8,128)}", "{1,0:T(8,128)(2,1)S(1)}",
                           "{1,0:E(4)}", "{1,0:S(1)SC(0:8)}"}) {
    const std::optional<Layout> layout = ParseLayout(text, 2);
    REQUIRE(layout);
    CHECK(!layout->is_strided);
    CHECK(layout->minor_to_major == (Dims{1, 0}));
  }
  CHECK(ParseLayout("{}", 0)->is_strided);
  CHECK(!ParseLayout("{:T(256)}", 0)->is_strided);
}

TEST_CASE("malformed layouts are unknown") {
  for (const char* text : {"", "{", "{}", "1,0", "{1}", "{1,1}", "{2,0}",
                           "{-1,0}", "{1,0,}", "{1;0}", "{1,0,2}"}) {
    CHECK(!ParseLayout(text, 2));
  }
}

TEST_CASE("strides follow the order") {
  CHECK(DenseStrides({2, 3, 4}, {2, 1, 0}) == (Dims{12, 4, 1}));
  CHECK(DenseStrides({2, 3, 4}, {1, 2, 0}) == (Dims{12, 1, 3}));
  CHECK(IsSameOrder({1, 3}, {0, 1}, {1, 0}));
  CHECK(IsSameOrder({0, 3}, {0, 1}, {1, 0}));
  CHECK(!IsSameOrder({2, 3}, {0, 1}, {1, 0}));
}

// Both are for numbers and lengths below 128, which take one byte.
std::string Integer(int field, int value) {
  return {static_cast<char>(field << 3), static_cast<char>(value)};
}

std::string Bytes(int field, const std::string& bytes) {
  return std::string{static_cast<char>(field << 3 | 2),
                     static_cast<char>(bytes.size())} +
         bytes;
}

// (int32[], float32[2,3]{0,1}) -> (int32[], float32[2,3]{0,1}), with the second
// result in the memory of `donated`.
std::string Module(int donated) {
  const std::string scalar = Integer(2, 4);
  const std::string matrix = Integer(2, 11) + Bytes(3, {2, 3}) +
                             Bytes(5, Integer(1, 0) + Integer(1, 1));
  const std::string results =
      Integer(2, 13) + Bytes(4, scalar) + Bytes(4, matrix);
  return Bytes(1, "name") +
         Bytes(4, Bytes(1, scalar) + Bytes(1, matrix) + Bytes(2, results)) +
         Bytes(8, Bytes(1, Bytes(1, {1}) + Integer(2, donated)));
}

bool IsUnreadable(const std::string& program, const char* format) {
  try {
    ParseSignature(program, format);
  } catch (const PluginError&) {
    return true;
  }
  return false;
}

TEST_CASE("signature has types and donations") {
  for (const Signature& signature :
       {ParseSignature(Module(1), "hlo"),
        ParseSignature(Bytes(1, Module(1)), "hlo_with_config")}) {
    REQUIRE(signature.parameters.size() == 2);
    REQUIRE(signature.results.size() == 2);
    CHECK(signature.parameters[0].type.dtype == DType::FromName("int32"));
    CHECK(!signature.parameters[0].donated_to);
    CHECK(signature.parameters[1].donated_to == 1U);
    CHECK(signature.results[1].shape == (Dims{2, 3}));
    CHECK(signature.results[1].minor_to_major == (Dims{0, 1}));
  }
}

TEST_CASE("malformed programs are errors") {
  CHECK(IsUnreadable(Module(1), "mlir"));
  CHECK(IsUnreadable(Module(2), "hlo"));
  CHECK(IsUnreadable(std::string(11, '\xff'), "hlo"));
  const std::string whole = Bytes(1, Module(1));
  for (size_t size = 0; size < whole.size(); ++size) {
    CHECK(IsUnreadable(whole.substr(0, size), "hlo_with_config"));
  }
}

// A program with no parameters, whose result is a float32 array.
std::string Returning(const std::string& shape, const std::string& order) {
  const std::string array =
      Integer(2, 11) + Bytes(3, shape) + Bytes(5, Bytes(1, order));
  return Bytes(4, Bytes(2, array));
}

TEST_CASE("an order must name each dimension once") {
  CHECK(!IsUnreadable(Returning({2, 3}, {0, 1}), "hlo"));
  CHECK(IsUnreadable(Returning({2, 3}, {1, 1}), "hlo"));
  CHECK(IsUnreadable(Returning({2, 3}, {1, 2}), "hlo"));
  CHECK(IsUnreadable(Returning({2, 3}, {1}), "hlo"));
}

TEST_CASE("a shape must be one that a tensor can have") {
  const std::string minus_one = std::string(9, '\xff') + '\x01';
  const std::string two_to_the_62 = std::string(8, '\x80') + '\x40';
  const std::string too_many(kMaxRank + 1, '\x01');
  for (const std::string& shape : {minus_one, two_to_the_62, too_many}) {
    CHECK(KindThrown([&] { ParseSignature(Returning(shape, ""), "hlo"); }) ==
          ErrorKind::kInvalidTensor);
  }
}

TEST_CASE("a result has at most one donor") {
  const auto donor = [](int parameter) {
    return Bytes(1, Bytes(1, {1}) + Integer(2, parameter));
  };
  CHECK(!IsUnreadable(Module(1) + Bytes(8, donor(1)), "hlo"));
  CHECK(IsUnreadable(Module(1) + Bytes(8, donor(1) + donor(0)), "hlo"));
}

}  // namespace
}  // namespace xla_bridge::pjrt
