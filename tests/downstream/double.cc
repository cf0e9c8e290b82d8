// Doubles a vector on the PJRT plugin that its argument names, and prints it.

#include <chrono>
#include <cstdint>
#include <iostream>
#include <optional>
#include <vector>

#include "plugin/pjrt/executable.h"
#include "plugin/pjrt/hand_off.h"

using namespace xla_bridge;

constexpr char kProgram[] = R"(
  func.func @main(%x: tensor<3xf32> {tf.aliasing_output = 0 : i32})
      -> tensor<3xf32> {
    %y = stablehlo.add %x, %x : tensor<3xf32>
    return %y : tensor<3xf32>
  })";

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: double PLUGIN\n";
    return 2;
  }
  alignas(64) static float values[] = {1, 2, 3};
  static int64_t size = 3;
  static DLManagedTensorVersioned managed{};
  managed.version = {1, 0};
  managed.dl_tensor = {values, {kDLCPU, 0}, 1, {kDLFloat, 32, 1},
                       &size,  nullptr,     0};

  auto client = pjrt::Client::Create(pjrt::Plugin::Load(argv[1]));
  const Request move{/*copy=*/std::nullopt, /*donate=*/true};
  pjrt::Buffer buffer = pjrt::FromDLPack(client, Tensor::Adopt(&managed), move);
  std::vector<pjrt::Buffer> results =
      pjrt::Executable(client, kProgram).Run({&buffer});
  DLManagedTensorVersioned* out = pjrt::ToDLPack(results[0], move).Release();

  const auto* doubled = static_cast<const float*>(out->dl_tensor.data);
  std::cout << doubled[0] << ' ' << doubled[1] << ' ' << doubled[2] << '\n';
  out->deleter(out);
  return pjrt::AwaitQueuedWork(std::chrono::seconds(10)) ? 0 : 1;
}
