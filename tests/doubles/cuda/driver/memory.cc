#include "tests/doubles/cuda/driver/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "tests/doubles/cuda/driver/capture.h"
#include "tests/doubles/cuda/driver/streams.h"
#include "tests/doubles/cuda/driver/trace.h"

namespace cudasim {
namespace {

// Device addresses lie in an inaccessible range of this size, and their bytes
// in a second one that follows it.
constexpr uint64_t kArenaBytes = uint64_t{1} << 38;
constexpr uint64_t kGranularity = uint64_t{2} << 20;
// Fresh memory is filled, so that reading it too early shows. XLA reserves
// gigabytes that it never uses, so only the start of a block is.
constexpr int kFreshByte = 0xCD;
constexpr size_t kMaxFilledBytes = size_t{32} << 20;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Guarded by the state's lock.
struct Memory {
  const uint64_t arena = reinterpret_cast<uint64_t>(
      mmap(nullptr, 2 * kArenaBytes, PROT_NONE, kAnonymous, -1, 0));
  uint64_t next_address = arena;
  std::map<uint64_t, Block> blocks;
  std::array<size_t, kDeviceCount> used_bytes = {};
};

Memory& GetMemory() {
  static auto* memory = new Memory;
  return *memory;
}

size_t FreeBytes(int device) {
  return kDeviceBytes - GetMemory().used_bytes[device];
}

// Addresses are never reused, so a use after free always faults.
uint64_t ReserveAddresses(size_t size) {
  Memory& memory = GetMemory();
  const uint64_t start =
      (memory.next_address / kGranularity + 1) * kGranularity;
  memory.next_address = start + size;
  return start;
}

void MapOnDevice(uint64_t start, size_t size, int device) {
  mprotect(BytesAt(start), size, PROT_READ | PROT_WRITE);
  std::memset(BytesAt(start), kFreshByte, std::min(size, kMaxFilledBytes));
  GetMemory().blocks[start] = {start, size, device, MemoryKind::kDevice};
  GetMemory().used_bytes[device] += size;
}

CUresult CheckMayAllocate() {
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  const Lock lock(GetState().mutex);
  return CheckUnsafeCall();
}

void AddHostBlock(void* pointer, size_t size, MemoryKind kind) {
  const Lock lock(GetState().mutex);
  GetMemory().blocks[AddressOf(pointer)] = {AddressOf(pointer), size,
                                            CurrentContext()->device, kind};
}

CUresult AllocateOnHost(void** pointer, size_t size, MemoryKind kind) {
  if (CUresult error = CheckMayAllocate()) return error;
  size = std::max<size_t>(size, 1);
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, kAnonymous, -1, 0);
  if (*pointer == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  AddHostBlock(*pointer, size, kind);
  return CUDA_SUCCESS;
}

// As on hardware, freeing waits for all the work on the block's device.
CUresult Free(uint64_t start) {
  if (start == 0) return CUDA_SUCCESS;
  Memory& memory = GetMemory();
  Lock lock(GetState().mutex);
  if (CUresult error = CheckUnsafeCall()) return error;
  const auto found = memory.blocks.find(start);
  if (found == memory.blocks.end()) return CUDA_ERROR_INVALID_VALUE;
  const Block block = found->second;
  Drain(lock, block.device);
  memory.blocks.erase(start);
  if (block.kind == MemoryKind::kDevice) {
    memory.used_bytes[block.device] -= block.size;
    madvise(BytesAt(start), block.size, MADV_DONTNEED);
    mprotect(BytesAt(start), block.size, PROT_NONE);
  } else if (block.kind != MemoryKind::kRegistered) {
    munmap(BytesAt(start), block.size);
  }
  return CUDA_SUCCESS;
}

template <class T>
CUresult Store(void* destination, T value) {
  *static_cast<T*>(destination) = value;
  return CUDA_SUCCESS;
}

}  // namespace

std::optional<Block> FindBlock(uint64_t address) {
  const Lock lock(GetState().mutex);
  const auto& blocks = GetMemory().blocks;
  const auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return std::nullopt;
  const Block& block = std::prev(after)->second;
  return block.Holds(address, 1) ? std::optional(block) : std::nullopt;
}

bool IsDeviceAddress(uint64_t address) {
  return address - GetMemory().arena < kArenaBytes;
}

char* BytesAt(uint64_t address) {
  return reinterpret_cast<char*>(
      IsDeviceAddress(address) ? address + kArenaBytes : address);
}

CUresult AllocateOnDevice(CUdeviceptr* address, size_t size) {
  const int device = CurrentContext()->device;
  const Lock lock(GetState().mutex);
  if (size > FreeBytes(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = ReserveAddresses(size);
  MapOnDevice(*address, size, device);
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  const Call call(__func__);
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  const Lock lock(GetState().mutex);
  *free = FreeBytes(CurrentContext()->device);
  *total = kDeviceBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  const Call call(__func__);
  if (CUresult error = CheckMayAllocate()) return error;
  return AllocateOnDevice(address, size);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size,
                           unsigned /*flags*/) {
  const Call call(__func__);
  void* pointer = nullptr;
  const CUresult result = AllocateOnHost(&pointer, size, MemoryKind::kManaged);
  *address = AddressOf(pointer);
  return result;
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  const Call call(__func__);
  return AllocateOnHost(pointer, size, MemoryKind::kPinned);
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned /*flags*/) {
  const Call call(__func__);
  if (CUresult error = CheckMayAllocate()) return error;
  if (FindBlock(AddressOf(pointer)))
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  AddHostBlock(pointer, size, MemoryKind::kRegistered);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  const Call call(__func__);
  return Free(address);
}

CUresult cuMemFreeHost(void* pointer) {
  const Call call(__func__);
  return Free(AddressOf(pointer));
}

CUresult cuMemHostUnregister(void* pointer) {
  const Call call(__func__);
  return Free(AddressOf(pointer));
}

// XLA allocates through the virtual memory API. Memory comes into being when it
// is mapped, so a handle only names a device, and can be mapped only once.

CUresult cuMemGetAllocationGranularity(
    size_t* granularity, const CUmemAllocationProp* /*properties*/,
    CUmemAllocationGranularity_flags /*option*/) {
  const Call call(__func__);
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  *handle = properties->location.id + 1;  // Zero would read as no handle.
  return size > FreeBytes(properties->location.id) ? CUDA_ERROR_OUT_OF_MEMORY
                                                   : CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size,
                             size_t /*alignment*/, CUdeviceptr /*hint*/,
                             unsigned long long /*flags*/) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  *address = ReserveAddresses(size);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t /*offset*/,
                  CUmemGenericAllocationHandle handle,
                  unsigned long long /*flags*/) {
  const Call call(__func__);
  const Lock lock(GetState().mutex);
  MapOnDevice(address, size, static_cast<int>(handle - 1));
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t /*size*/) {
  const Call call(__func__);
  return Free(address);
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return Accept(__func__);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) { return Accept(__func__); }

CUresult cuMemAddressFree(CUdeviceptr, size_t) { return Accept(__func__); }

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size,
                              CUdeviceptr address) {
  const Call call(__func__);
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  const std::optional<Block> block = FindBlock(address);
  if (!block) return CUDA_ERROR_NOT_FOUND;
  if (start) *start = block->start;
  if (size) *size = block->size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute,
                               CUdeviceptr address) {
  const Call call(__func__);
  const std::optional<Block> block = FindBlock(address);
  if (!block) return CUDA_ERROR_INVALID_VALUE;
  const bool pinned = block->kind == MemoryKind::kPinned ||
                      block->kind == MemoryKind::kRegistered;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return Store<CUcontext>(value, &GetState().contexts[block->device]);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return Store<unsigned>(
          value, pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return Store<unsigned>(value, block->kind == MemoryKind::kManaged);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return Store<int>(value, block->device);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return Store<CUdeviceptr>(value, address);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return Store<CUdeviceptr>(value, block->start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return Store<size_t>(value, block->size);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

}  // extern "C"
}  // namespace cudasim
