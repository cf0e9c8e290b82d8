// Which arguments a program takes over. PJRT has no call for that, so this
// reads the compiled HloModuleProto, with no help from the code under test.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tests/doubles/standin.h"

namespace standin {
namespace {

// Field numbers, from XLA's hlo.proto and xla.proto.
constexpr uint64_t kModuleOfModuleWithConfig = 1;
constexpr uint64_t kAliasesOfModule = 8;
constexpr uint64_t kEntriesOfAliases = 1;
constexpr uint64_t kOutputIndexOfEntry = 1;
constexpr uint64_t kParameterOfEntry = 2;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2 };

uint64_t TakeVarint(std::string_view& rest) {
  uint64_t value = 0;
  for (int shift = 0; !rest.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) break;
  }
  return value;
}

// The bytes of each occurrence of a field.
std::vector<std::string_view> Fields(std::string_view message,
                                     uint64_t number) {
  std::vector<std::string_view> found;
  while (!message.empty()) {
    const uint64_t key = TakeVarint(message);
    size_t size = key % 8 == kFixed64 ? 8 : 4;
    if (key % 8 == kDelimited) {
      size = TakeVarint(message);
    } else if (key % 8 == kVarint) {
      std::string_view rest = message;
      TakeVarint(rest);
      size = message.size() - rest.size();
    }
    if (key / 8 == number) found.push_back(message.substr(0, size));
    message.remove_prefix(size);
  }
  return found;
}

std::string_view Field(std::string_view message, uint64_t number) {
  const std::vector<std::string_view> found = Fields(message, number);
  return found.empty() ? std::string_view() : found.front();
}

// An integer, or the first of a packed list. An absent field is zero.
uint64_t Integer(std::string_view message, uint64_t number) {
  std::string_view bytes = Field(message, number);
  return TakeVarint(bytes);
}

}  // namespace

std::map<size_t, size_t> AliasesOf(PJRT_Executable* executable) {
  PJRT_Program program{};
  program.struct_size = PJRT_Program_STRUCT_SIZE;
  // With nowhere to write, the call gives the size.
  CPU(PJRT_Executable_OptimizedProgram, executable, &program);
  std::string code(program.code_size, '\0');
  program.code = code.data();
  CPU(PJRT_Executable_OptimizedProgram, executable, &program);
  const std::string_view module =
      std::string_view(program.format, program.format_size) == "hlo"
          ? std::string_view(code)
          : Field(code, kModuleOfModuleWithConfig);

  std::map<size_t, size_t> aliases;
  for (const std::string_view entry :
       Fields(Field(module, kAliasesOfModule), kEntriesOfAliases)) {
    aliases[Integer(entry, kParameterOfEntry)] =
        Integer(entry, kOutputIndexOfEntry);
  }
  return aliases;
}

}  // namespace standin
