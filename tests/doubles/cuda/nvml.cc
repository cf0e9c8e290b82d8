// libnvidia-ml. XLA sees no GPU unless NVML starts, and torch counts devices
// with it.
#include <cuda.h>

#include <cstdio>

namespace {

constexpr int kSuccess = 0;

}  // namespace

extern "C" {

int nvmlInit() { return kSuccess; }

int nvmlInit_v2() { return kSuccess; }

int nvmlDeviceGetCount_v2(int* count) { return cuDeviceGetCount(count); }

int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  std::snprintf(text, size, "580.0.0");
  return kSuccess;
}

const char* nvmlErrorString(int /*error*/) { return "not simulated"; }

}  // extern "C"
