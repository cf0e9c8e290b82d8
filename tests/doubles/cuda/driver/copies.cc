// Copies and fills, which block the host only where CUDA documents that they
// do.
#include <algorithm>
#include <cstring>
#include <sstream>

#include "tests/doubles/cuda/driver/memory.h"
#include "tests/doubles/cuda/driver/streams.h"
#include "tests/doubles/cuda/driver/trace.h"

namespace cudasim {
namespace {

// One end of a copy.
struct End {
  explicit End(uint64_t address)
      : address(address),
        on_device(IsDeviceAddress(address)),
        block(FindBlock(address)) {}

  bool IsPageable() const { return !block; }
  bool Holds(size_t size) const {
    return block ? block->Holds(address, size) : !on_device;
  }

  uint64_t address;
  bool on_device;
  std::optional<Block> block;
};

// As in "H2D 4096 pinned 0x7f0000000000".
std::string Describe(const End& to, const End& from, size_t size) {
  std::ostringstream text;
  text << (from.on_device ? "D" : "H") << (to.on_device ? "2D " : "2H ")
       << size;
  for (const End* end : {&from, &to}) {
    if (end->on_device) continue;
    text << (end->IsPageable() ? " pageable 0x" : " pinned 0x") << std::hex
         << end->address;
  }
  return text.str();
}

CUresult Copy(uint64_t destination, uint64_t source, size_t size,
              CUstream stream, HostWaits host_waits) {
  if (size == 0) return CUDA_SUCCESS;
  const End to(destination);
  const End from(source);
  if (!to.Holds(size) || !from.Holds(size)) return CUDA_ERROR_INVALID_VALUE;
  if (IsTracing()) Note(Describe(to, from, size));
  if (to.on_device && from.on_device) {
    host_waits = HostWaits::kNo;
  } else if (to.IsPageable()) {
    host_waits = HostWaits::kYes;
  }
  if (from.IsPageable() && host_waits == HostWaits::kNo) {
    // The caller may reuse pageable memory as soon as the call returns.
    return Enqueue(stream, [=, staged = std::string(BytesAt(source), size)] {
      std::copy(staged.begin(), staged.end(), BytesAt(destination));
    });
  }
  return Enqueue(
      stream,
      [=] { std::memmove(BytesAt(destination), BytesAt(source), size); },
      host_waits);
}

template <class T>
CUresult Fill(uint64_t address, T value, size_t count, CUstream stream) {
  const End to(address);
  if (count > 0 && (to.IsPageable() || !to.Holds(count * sizeof(T))))
    return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(stream, [=] {
    std::fill_n(reinterpret_cast<T*>(BytesAt(address)), count, value);
  });
}

}  // namespace

extern "C" {

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  const Call call(__func__);
  return Copy(to, from, size, CU_STREAM_LEGACY, HostWaits::kYes);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  const Call call(__func__);
  return Copy(to, AddressOf(from), size, CU_STREAM_LEGACY, HostWaits::kYes);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  const Call call(__func__);
  return Copy(AddressOf(to), from, size, CU_STREAM_LEGACY, HostWaits::kYes);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size,
                       CUstream stream) {
  const Call call(__func__);
  return Copy(to, from, size, stream, HostWaits::kNo);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size,
                           CUstream stream) {
  const Call call(__func__);
  return Copy(to, AddressOf(from), size, stream, HostWaits::kNo);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size,
                           CUstream stream) {
  const Call call(__func__);
  return Copy(AddressOf(to), from, size, stream, HostWaits::kNo);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size,
                           CUstream stream) {
  const Call call(__func__);
  return Copy(to, from, size, stream, HostWaits::kNo);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext /*to_context*/,
                           CUdeviceptr from, CUcontext /*from_context*/,
                           size_t size, CUstream stream) {
  const Call call(__func__);
  return Copy(to, from, size, stream, HostWaits::kNo);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count,
                         CUstream stream) {
  const Call call(__func__);
  return Fill(address, value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr address, unsigned short value,
                          size_t count, CUstream stream) {
  const Call call(__func__);
  return Fill(address, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count,
                          CUstream stream) {
  const Call call(__func__);
  return Fill(address, value, count, stream);
}

}  // extern "C"
}  // namespace cudasim
