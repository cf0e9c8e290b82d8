// Device memory is host memory behind addresses that the host cannot touch.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <optional>

namespace cudasim {

enum class MemoryKind { kDevice, kPinned, kRegistered, kManaged };

// An allocation that the driver knows, and so one that a kernel may touch.
struct Block {
  uint64_t start = 0;
  size_t size = 0;
  int device = 0;
  MemoryKind kind = MemoryKind::kDevice;

  bool Holds(uint64_t address, size_t bytes) const {
    return address >= start && bytes <= size && address - start <= size - bytes;
  }
};

inline uint64_t AddressOf(const void* pointer) {
  return reinterpret_cast<uint64_t>(pointer);
}

// Whether the address is, or once was, device memory.
bool IsDeviceAddress(uint64_t address);

// Returns nothing for pageable or freed memory. Takes the state's lock.
std::optional<Block> FindBlock(uint64_t address);

// Returns where the bytes behind a device or host address really are.
char* BytesAt(uint64_t address);

// cuMemAlloc on the current device, exempt from the rules of capture.
CUresult AllocateOnDevice(CUdeviceptr* address, size_t size);

}  // namespace cudasim
