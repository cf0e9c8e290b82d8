// torch ships machine code only, so its fill, copy and sleep kernels are
// recognized by name. The layouts of their arguments are those of torch 2.14.
#include <cstring>
#include <string_view>
#include <thread>
#include <vector>

#include "tests/doubles/cuda/driver/kernels.h"
#include "tests/doubles/cuda/driver/memory.h"
#include "tests/doubles/cuda/ptx/arithmetic.h"

namespace cudasim {
namespace {

// The device's clock rate, which torch.cuda._sleep counts in.
constexpr int64_t kCyclesPerMicrosecond = 1600;

struct ScalarType {
  int code;  // Its value in c10::ScalarType.
  std::string_view mangled;
  size_t size;
  ptx::Kind kind;  // kBits for a type that is copied, but never converted.
};

constexpr ScalarType kFloat16 = {5, "N3c104Half", 2, ptx::Kind::kFloat};
constexpr ScalarType kFloat32 = {6, "f", 4, ptx::Kind::kFloat};
constexpr ScalarType kBool = {11, "b", 1, ptx::Kind::kUnsigned};
constexpr ScalarType kBfloat16 = {15, "N3c108BFloat16", 2, ptx::Kind::kBfloat};
constexpr ScalarType kScalarTypes[] = {
    {0, "h", 1, ptx::Kind::kUnsigned},
    {1, "a", 1, ptx::Kind::kSigned},
    {2, "s", 2, ptx::Kind::kSigned},
    {3, "i", 4, ptx::Kind::kSigned},
    {4, "l", 8, ptx::Kind::kSigned},
    kFloat16,
    kFloat32,
    {7, "d", 8, ptx::Kind::kFloat},
    {9, "N3c107complexIf", 8, ptx::Kind::kBits},
    {10, "N3c107complexId", 16, ptx::Kind::kBits},
    kBool,
    kBfloat16,
    {23, "N3c1011Float8_e5m2", 1, ptx::Kind::kBits},
    {24, "N3c1013Float8_e4m3fn", 1, ptx::Kind::kBits},
    {27, "t", 2, ptx::Kind::kUnsigned},
    {28, "j", 4, ptx::Kind::kUnsigned},
    {29, "m", 8, ptx::Kind::kUnsigned},
};

// torch's OffsetCalculator, with which a strided kernel's closure begins.
template <int kOperands>
struct OffsetCalculator {
  static constexpr int kMaxDims = 25;
  struct Divider {
    uint32_t size, magic, shift;
  };
  int dims;
  Divider dividers[kMaxDims];
  uint32_t byte_strides[kMaxDims][kOperands];
};

template <int kOperands>
struct StridedClosure {
  OffsetCalculator<kOperands> offsets;
  uint64_t addresses[kOperands];
  // The functor follows.
};

struct Operand {
  const ScalarType* type = nullptr;
  uint64_t address = 0;
  std::vector<uint32_t> byte_strides;
};

// A copy, or a fill, which is a copy from `constant`.
struct Elementwise {
  uint32_t count = 0;
  std::vector<uint32_t> sizes;  // Fastest first.
  Operand to;
  Operand from;
  std::string constant;
};

template <class T>
T Read(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

bool Contains(std::string_view name, std::string_view part) {
  return name.find(part) != std::string_view::npos;
}

// Returns the type whose mangled name follows `marker` in `name`, or null.
const ScalarType* TypeAfter(std::string_view name, std::string_view marker) {
  if (!Contains(name, marker)) return nullptr;
  name.remove_prefix(name.find(marker) + marker.size());
  for (const ScalarType& type : kScalarTypes) {
    if (name.substr(0, type.mangled.size()) == type.mangled) return &type;
  }
  return nullptr;
}

const ScalarType* TypeWithCode(int code) {
  for (const ScalarType& type : kScalarTypes) {
    if (type.code == code) return &type;
  }
  return nullptr;
}

void Convert(char* to, const ScalarType& to_type, const char* from,
             const ScalarType& from_type) {
  const ptx::Type source = {from_type.kind,
                            static_cast<int>(8 * from_type.size)};
  const ptx::Type target = {to_type.kind, static_cast<int>(8 * to_type.size)};
  uint64_t bits = 0;
  std::memcpy(&bits, from, from_type.size);
  if (to_type.code == kBool.code) {
    bits = source.IsFloat() ? ptx::ToDouble(bits, source) != 0 : bits != 0;
  } else {
    bits = ptx::Convert(bits, source, target);
  }
  std::memcpy(to, &bits, to_type.size);
}

// Faults, and returns false, unless the kernel may touch all of `operand`.
bool CheckAccess(const Operand& operand, const std::vector<uint32_t>& sizes) {
  uint64_t extent = operand.type->size;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    extent += uint64_t{sizes[dim] - 1} * operand.byte_strides[dim];
  const std::optional<Block> block = FindBlock(operand.address);
  if (!block || !block->Holds(operand.address, extent)) {
    Fault(CUDA_ERROR_ILLEGAL_ADDRESS,
          "a torch kernel touches unallocated memory");
    return false;
  }
  if (operand.address % operand.type->size != 0) {
    Fault(CUDA_ERROR_MISALIGNED_ADDRESS, "a torch kernel is misaligned");
    return false;
  }
  return true;
}

void Run(const Elementwise& kernel) {
  const auto& [count, sizes, to, from, constant] = kernel;
  const bool fills = !constant.empty();
  if (!CheckAccess(to, sizes) || (!fills && !CheckAccess(from, sizes))) return;
  char* const to_bytes = BytesAt(to.address);
  const char* const from_bytes =
      fills ? constant.data() : BytesAt(from.address);
  for (uint32_t index = 0; index < count; ++index) {
    char* target = to_bytes;
    const char* source = from_bytes;
    for (uint32_t dim = 0, rest = index; dim < sizes.size();
         rest /= sizes[dim++]) {
      const uint64_t position = rest % sizes[dim];
      target += position * to.byte_strides[dim];
      if (!fills) source += position * from.byte_strides[dim];
    }
    if (to.type->code == from.type->code) {
      std::memcpy(target, source, to.type->size);
    } else {
      Convert(target, *to.type, source, *from.type);
    }
  }
}

// Reads a strided kernel's shape and addresses, and returns its functor.
template <int kOperands>
const char* ReadStrided(const void* argument, Elementwise& kernel) {
  const auto closure = Read<StridedClosure<kOperands>>(argument);
  Operand* const operands[] = {&kernel.to, &kernel.from};
  for (int dim = 0; dim < closure.offsets.dims; ++dim) {
    kernel.sizes.push_back(closure.offsets.dividers[dim].size);
    for (int i = 0; i < kOperands; ++i)
      operands[i]->byte_strides.push_back(closure.offsets.byte_strides[dim][i]);
  }
  for (int i = 0; i < kOperands; ++i)
    operands[i]->address = closure.addresses[i];
  return static_cast<const char*>(argument) + sizeof closure;
}

Work BindElementwise(const std::string& name, void** arguments) {
  const bool fills = Contains(name, "FillFunctorI");
  if (!fills && !Contains(name, "_copy_kernel_cuda")) return {};
  // The type is the fill functor's template argument, or the copying lambda's
  // parameter.
  const ScalarType* type = TypeAfter(name, fills ? "FillFunctorI" : "EUl");
  if (type == nullptr) return {};

  Elementwise kernel;
  kernel.count = Read<uint32_t>(arguments[0]);
  kernel.to.type = kernel.from.type = type;
  if (Contains(name, "bfloat16_copy_kernel")) {
    kernel.to.type = &kBfloat16;
  } else if (Contains(name, "float16_copy_kernel")) {
    kernel.to.type = &kFloat16;
  } else if (Contains(name, "tofloat32_copy_kernel")) {
    kernel.to.type = &kFloat32;
  }

  const char* functor = static_cast<const char*>(arguments[1]);
  // The length prefix tells this kernel from the vectorized and unrolled ones.
  if (Contains(name, "18elementwise_kernel")) {
    functor = fills ? ReadStrided<1>(arguments[1], kernel)
                    : ReadStrided<2>(arguments[1], kernel);
    if (!fills && !Contains(name, "_nocast")) {
      // The types follow the lambda, which is empty and takes one byte.
      kernel.to.type = TypeWithCode(functor[1]);
      kernel.from.type = TypeWithCode(functor[2]);
    }
  } else {
    const auto* addresses = static_cast<const uint64_t*>(arguments[2]);
    kernel.to.address = addresses[0];
    if (!fills) kernel.from.address = addresses[1];
    if (Contains(name, "LoadWithCast")) {
      kernel.from.type = TypeWithCode(Read<int8_t>(arguments[5]));
      kernel.to.type = TypeWithCode(Read<int8_t>(arguments[6]));
    }
  }
  if (fills) kernel.constant.assign(functor, type->size);

  const ScalarType* to = kernel.to.type;
  const ScalarType* from = kernel.from.type;
  if (to == nullptr || from == nullptr) return {};
  if (to->code != from->code &&
      (to->kind == ptx::Kind::kBits || from->kind == ptx::Kind::kBits))
    return {};
  if (kernel.sizes.empty()) {
    kernel.sizes = {kernel.count};
    kernel.to.byte_strides = {static_cast<uint32_t>(to->size)};
    kernel.from.byte_strides = {static_cast<uint32_t>(from->size)};
  }
  return [kernel] { Run(kernel); };
}

}  // namespace

Work BindTorchKernel(const std::string& name, void** arguments) {
  if (Contains(name, "spin_kernel")) {
    const std::chrono::microseconds duration(Read<int64_t>(arguments[0]) /
                                             kCyclesPerMicrosecond);
    return [duration] { std::this_thread::sleep_for(duration); };
  }
  return Contains(name, "elementwise_kernel") ? BindElementwise(name, arguments)
                                              : Work();
}

}  // namespace cudasim
