// The stand-in's device pointers, views, layouts and external references.

#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/doubles/standin.h"

namespace standin {
namespace {

// Makes an address non-canonical, so that the host faults on it.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;
constexpr uintptr_t kCpuAlignment = 64;

// What no packaged header of this version declares.
struct BufferLayoutArgs {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  PJRT_Buffer* buffer;
  void* layout;
};
struct LayoutsExtension {
  PJRT_Extension_Base base;
  void (*other_functions[3])();
  PJRT_Error* (*buffer_layout)(BufferLayoutArgs*);
};

struct View {
  void* pointer;  // As the caller gave it.
  void (*release)(void*, void*);
  void* argument;
  bool has_layout;
  bool is_writable;  // Whether the CPU plugin reuses the memory if it is
                     // donated.
  bool deleted = false;
};

struct State {
  std::atomic<bool> tiled = false;
  const LayoutsExtension* cpu_layouts = nullptr;
  std::vector<void*>
      layouts;  // A copy of that table, whose length we do not know.

  std::mutex mutex;  // Guards the rest.
  std::map<PJRT_Buffer*, View> views;
  std::map<PJRT_Buffer*, int> external_references;  // Holds no zero.
};

State& state = *new State;

bool IsDeviceMemory(PJRT_Memory* memory) {
  if (memory == nullptr) return true;
  const auto kind = CPU(PJRT_Memory_Kind, memory);
  return std::string_view(kind.kind, kind.kind_size) == "device";
}

bool IsOnDevice(PJRT_Buffer* buffer) {
  return IsDeviceMemory(CPU(PJRT_Buffer_Memory, buffer).memory);
}

uintptr_t PublicAddress(PJRT_Buffer* buffer, uintptr_t address) {
  const uintptr_t bit = address != 0 && IsOnDevice(buffer) ? kDeviceBit : 0;
  const std::lock_guard lock(state.mutex);
  const auto view = state.views.find(buffer);
  return view == state.views.end()
             ? address | bit
             : reinterpret_cast<uintptr_t>(view->second.pointer);
}

std::optional<View> FindView(PJRT_Buffer* buffer) {
  const std::lock_guard lock(state.mutex);
  const auto found = state.views.find(buffer);
  if (found == state.views.end()) return std::nullopt;
  return found->second;
}

void CountExternalReferences(PJRT_Buffer* buffer, int change) {
  const std::lock_guard lock(state.mutex);
  if ((state.external_references[buffer] += change) <= 0) {
    state.external_references.erase(buffer);
  }
}

void MarkDeleted(PJRT_Buffer* buffer) {
  const std::lock_guard lock(state.mutex);
  const auto found = state.views.find(buffer);
  if (found != state.views.end()) found->second.deleted = true;
}

// Like XLA's GPU client, lets go of a view without waiting for queued work.
void ReleaseIfUnused(PJRT_Buffer* buffer) {
  std::unique_lock lock(state.mutex);
  const auto found = state.views.find(buffer);
  if (found == state.views.end()) return;
  const View view = found->second;
  if (!view.deleted || state.external_references.count(buffer) > 0) return;
  state.views.erase(found);
  lock.unlock();
  if (view.release != nullptr) view.release(view.pointer, view.argument);
}

void AbortIfItHasNoLayout(PJRT_Buffer* buffer) {
  const std::optional<View> view = FindView(buffer);
  if (!view || view->has_layout) return;
  std::fputs("stand-in: this view was made with no layout\n", stderr);
  std::abort();
}

bool IsRowMajor(const PJRT_Buffer_MemoryLayout* layout) {
  if (layout == nullptr) return true;
  if (layout->type != PJRT_Buffer_MemoryLayout_Type_Tiled) return false;
  const size_t rank = layout->tiled.minor_to_major_size;
  for (size_t i = 0; i < rank; ++i) {
    if (static_cast<size_t>(layout->tiled.minor_to_major[i]) != rank - 1 - i)
      return false;
  }
  return true;
}

// The CPU plugin copies a donated view, but writes in place to host memory that
// it imported this way. Null if it would not share the memory.
PJRT_Buffer* ImportWritable(
    const PJRT_Client_CreateViewOfDeviceBuffer_Args& view) {
  if (view.device_buffer_ptr == nullptr || !IsRowMajor(view.layout))
    return nullptr;
  PJRT_Client_BufferFromHostBuffer_Args args{};
  args.struct_size = PJRT_Client_BufferFromHostBuffer_Args_STRUCT_SIZE;
  args.client = view.client;
  args.data = view.device_buffer_ptr;
  args.type = view.element_type;
  args.dims = view.dims;
  args.num_dims = view.num_dims;
  args.host_buffer_semantics = PJRT_HostBufferSemantics_kMutableZeroCopy;
  args.device = view.device;
  args.memory = view.memory;
  if (PJRT_Error* error =
          configuration.cpu->PJRT_Client_BufferFromHostBuffer(&args)) {
    PJRT_Error_Destroy_Args drop{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr,
                                 error};
    configuration.cpu->PJRT_Error_Destroy(&drop);
    return nullptr;
  }
  CPU(PJRT_Event_Destroy, args.done_with_host_buffer);
  AwaitAndDestroy(CPU(PJRT_Buffer_ReadyEvent, args.buffer).event);
  if (CPU(PJRT_Buffer_OpaqueDeviceMemoryDataPointer, args.buffer)
          .device_memory_ptr == args.data) {
    return args.buffer;
  }
  CPU(PJRT_Buffer_Destroy, args.buffer);
  return nullptr;
}

PJRT_Error* CreateView(PJRT_Client_CreateViewOfDeviceBuffer_Args* args) {
  const auto given = reinterpret_cast<uintptr_t>(args->device_buffer_ptr);
  const bool on_device = IsDeviceMemory(args->memory);
  Log("view", args->stream, static_cast<intptr_t>(given));
  if (on_device && configuration.platform == "tpu") {
    return NewError(PJRT_Error_Code_UNIMPLEMENTED, "a TPU has no views");
  }
  if (given != 0 && on_device != ((given & kDeviceBit) != 0)) {
    return NewError(PJRT_Error_Code_INVALID_ARGUMENT, "wrong kind of memory");
  }
  if (given % 16 != 0) {
    return NewError(PJRT_Error_Code_FAILED_PRECONDITION, "misaligned view");
  }
  auto inner = *args;
  inner.stream = 0;
  inner.device_buffer_ptr = reinterpret_cast<void*>(given & ~kDeviceBit);
  inner.on_delete_callback_arg = nullptr;
  inner.on_delete_callback = [](void*, void* twin) { std::free(twin); };
  // A GPU takes 16-byte alignment and the CPU does not, so compute on a twin.
  if (given % kCpuAlignment != 0) {
    if (PJRT_Error* error = [&] {
          auto probe = inner;
          probe.device_buffer_ptr = reinterpret_cast<void*>(kCpuAlignment);
          PJRT_Error* failed =
              configuration.cpu->PJRT_Client_CreateViewOfDeviceBuffer(&probe);
          inner.buffer = probe.buffer;
          return failed;
        }()) {
      return error;
    }
    const size_t size = CPU(PJRT_Buffer_OnDeviceSizeInBytes, inner.buffer)
                            .on_device_size_in_bytes;
    CPU(PJRT_Buffer_Destroy, inner.buffer);
    void* twin = std::aligned_alloc(kCpuAlignment, (size | 63) + 1);
    std::memcpy(twin, inner.device_buffer_ptr, size);
    inner.device_buffer_ptr = inner.on_delete_callback_arg = twin;
  }
  inner.buffer =
      on_device && given % kCpuAlignment == 0 ? ImportWritable(inner) : nullptr;
  const bool is_writable = inner.buffer != nullptr;
  if (!is_writable) {
    PJRT_Error* error =
        configuration.cpu->PJRT_Client_CreateViewOfDeviceBuffer(&inner);
    if (error != nullptr) return error;
  }
  args->buffer = inner.buffer;
  const std::lock_guard lock(state.mutex);
  state.views[args->buffer] = {
      args->device_buffer_ptr, args->on_delete_callback,
      args->on_delete_callback_arg, args->layout != nullptr, is_writable};
  return nullptr;
}

// Puts a changed copy of the CPU plugin's layouts extension ahead of it.
void OverrideLayouts(PJRT_Api& api) {
  const PJRT_Extension_Base* found = api.extension_start;
  while (found->type != PJRT_Extension_Type_Layouts) found = found->next;
  state.cpu_layouts = reinterpret_cast<const LayoutsExtension*>(found);
  state.layouts.resize(found->struct_size / sizeof(void*));
  std::memcpy(state.layouts.data(), found, found->struct_size);
  auto* copy = reinterpret_cast<LayoutsExtension*>(state.layouts.data());
  copy->buffer_layout = [](BufferLayoutArgs* args) {
    AbortIfItHasNoLayout(args->buffer);
    return state.cpu_layouts->buffer_layout(args);
  };
  copy->base.next = std::exchange(api.extension_start, &copy->base);
}

}  // namespace

void SetTiled(bool tiled) { state.tiled = tiled; }

bool HasExternalReference(PJRT_Buffer* buffer) {
  const std::lock_guard lock(state.mutex);
  return state.external_references.count(buffer) > 0;
}

bool IsViewOfPinnedMemory(PJRT_Buffer* buffer) {
  return FindView(buffer) && !IsOnDevice(buffer);
}

void PassViewOn(PJRT_Buffer* donated, PJRT_Buffer* result) {
  const std::lock_guard lock(state.mutex);
  const auto found = state.views.find(donated);
  if (found == state.views.end() || !found->second.is_writable) return;
  found->second.has_layout = true;  // A result has its program's layout.
  state.views[result] = found->second;
  state.views.erase(found);
}

void OverrideBuffers(PJRT_Api& api) {
  OverrideLayouts(api);
  api.PJRT_Client_CreateViewOfDeviceBuffer = CreateView;
  api.PJRT_Client_BufferFromHostBuffer = [](auto* args) {
    auto inner = *args;  // An accelerator never aliases host memory.
    inner.host_buffer_semantics =
        PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
    PJRT_Error* error =
        configuration.cpu->PJRT_Client_BufferFromHostBuffer(&inner);
    args->done_with_host_buffer = inner.done_with_host_buffer;
    args->buffer = inner.buffer;
    return error;
  };
  api.PJRT_Buffer_IsOnCpu = [](auto* args) -> PJRT_Error* {
    args->is_on_cpu = false;
    return nullptr;
  };
  api.PJRT_Buffer_UnsafePointer = [](auto* args) {
    PJRT_Error* error = configuration.cpu->PJRT_Buffer_UnsafePointer(args);
    if (error != nullptr) return error;
    args->buffer_pointer = PublicAddress(args->buffer, args->buffer_pointer);
    return error;
  };
  api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer = [](auto* args) {
    PJRT_Error* error =
        configuration.cpu->PJRT_Buffer_OpaqueDeviceMemoryDataPointer(args);
    if (error != nullptr) return error;
    args->device_memory_ptr = reinterpret_cast<void*>(PublicAddress(
        args->buffer, reinterpret_cast<uintptr_t>(args->device_memory_ptr)));
    return error;
  };
  api.PJRT_Buffer_GetMemoryLayout = [](auto* args) {
    static constexpr int64_t kTile[] = {128};
    static constexpr size_t kTileRank[] = {1};
    AbortIfItHasNoLayout(args->buffer);
    PJRT_Error* error = configuration.cpu->PJRT_Buffer_GetMemoryLayout(args);
    if (error == nullptr && state.tiled && IsOnDevice(args->buffer)) {
      args->layout.tiled.tile_dims = kTile;
      args->layout.tiled.tile_dim_sizes = kTileRank;
      args->layout.tiled.num_tiles = 1;
    }
    return error;
  };
  api.PJRT_Buffer_IncreaseExternalReferenceCount = [](auto* args) {
    PJRT_Error* error =
        configuration.cpu->PJRT_Buffer_IncreaseExternalReferenceCount(args);
    if (error != nullptr) return error;
    CountExternalReferences(args->buffer, 1);
    return error;
  };
  api.PJRT_Buffer_DecreaseExternalReferenceCount = [](auto* args) {
    CountExternalReferences(args->buffer, -1);
    ReleaseIfUnused(args->buffer);
    return configuration.cpu->PJRT_Buffer_DecreaseExternalReferenceCount(args);
  };
  api.PJRT_Buffer_Delete = [](auto* args) {
    MarkDeleted(args->buffer);
    ReleaseIfUnused(args->buffer);
    return configuration.cpu->PJRT_Buffer_Delete(args);
  };
  api.PJRT_Buffer_Destroy = [](auto* args) {
    {
      // External references die with their buffer.
      const std::lock_guard lock(state.mutex);
      state.external_references.erase(args->buffer);
    }
    MarkDeleted(args->buffer);
    ReleaseIfUnused(args->buffer);
    return configuration.cpu->PJRT_Buffer_Destroy(args);
  };
}

}  // namespace standin
