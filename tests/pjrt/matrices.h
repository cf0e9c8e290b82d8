// A small matrix and a program on it, for tests on any plugin.

#ifndef TESTS_PJRT_MATRICES_H_
#define TESTS_PJRT_MATRICES_H_

#include <algorithm>
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "plugin/copy/allocation.h"
#include "plugin/copy/copy.h"
#include "plugin/pjrt/hand_off.h"

namespace xla_bridge::pjrt {

// Where Bazel puts it, beside the directory that a test runs in.
inline constexpr char kCpuPlugin[] = "../xla_bridge_cpu_plugin/xla_cpu_pjrt.so";

using ClientPtr = std::shared_ptr<Client>;
using Floats = std::vector<float>;

inline constexpr Request kShare{/*copy=*/false};
inline constexpr Request kCopy{/*copy=*/true};
inline constexpr Request kMove{/*copy=*/false, /*donate=*/true};

inline constexpr char kDouble[] = R"(
  func.func @main(%x: tensor<2x3xf32> {tf.aliasing_output = 0 : i32})
      -> tensor<2x3xf32> {
    %y = stablehlo.add %x, %x : tensor<2x3xf32>
    return %y : tensor<2x3xf32>
  })";

inline const Floats kRamp = {0, 1, 2, 3, 4, 5};
inline const Floats kDoubled = {0, 2, 4, 6, 8, 10};

inline Tensor Ramp() {
  Tensor tensor = Allocate(DType::FromName("float32"), {2, 3});
  std::copy(kRamp.begin(), kRamp.end(),
            reinterpret_cast<float*>(tensor.info().data));
  return tensor;
}

inline Floats Values(const Tensor& tensor) {
  const TensorInfo& info = tensor.info();
  Floats values(info.size());
  CopyInto(info, MakeInfo(values.data(), kHost, info.dtype, info.shape));
  return values;
}

inline Floats Values(Buffer& buffer) {
  return Values(ToDLPack(buffer, {}, {&AnyConsumer(), kHost}).tensor);
}

// A plugin lets go of memory on its own threads.
template <typename Object>
bool Expires(const std::weak_ptr<Object>& watch) {
  for (int i = 0; i < 10000 && !watch.expired(); ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return watch.expired();
}

}  // namespace xla_bridge::pjrt

#endif  // TESTS_PJRT_MATRICES_H_
