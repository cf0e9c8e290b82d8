// libcudnn. XLA compiles nothing without a cuDNN handle, and the real library
// cannot make one on the simulated driver. No cuDNN operation is simulated.
#include <cstddef>

namespace {

constexpr int kSuccess = 0;
// Major, minor and patch, which is also the order of libraryPropertyType.
constexpr int kVersion[] = {9, 24, 0};

}  // namespace

extern "C" {

size_t cudnnGetVersion() {
  return kVersion[0] * 10000 + kVersion[1] * 100 + kVersion[2];
}

int cudnnGetProperty(int property, int* value) {
  *value = kVersion[property];
  return kSuccess;
}

int cudnnCreate(void** handle) {
  static int any_object;
  *handle = &any_object;
  return kSuccess;
}

int cudnnDestroy(void* /*handle*/) { return kSuccess; }

int cudnnSetStream(void* /*handle*/, void* /*stream*/) { return kSuccess; }

}  // extern "C"
