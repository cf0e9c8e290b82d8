// The types of the PJRT C API that we use, as of version 0.115. An older
// plugin ignores the fields that were added at the end of a struct since.
//
// Types and fields have PJRT's own names, so that tests/pjrt/test_c_api.py can
// hold each one against pjrt_c_api.h. A program may include both headers.

#ifndef PLUGIN_PJRT_C_API_H_
#define PLUGIN_PJRT_C_API_H_

#include <cstddef>
#include <cstdint>

struct PJRT_Api;
struct PJRT_Buffer;
struct PJRT_Client;
struct PJRT_Device;
struct PJRT_DeviceDescription;
struct PJRT_Error;
struct PJRT_Event;
struct PJRT_Executable;
struct PJRT_Layouts_MemoryLayout;
struct PJRT_Layouts_SerializedLayout;
struct PJRT_LoadedExecutable;
struct PJRT_Memory;

namespace xla_bridge::pjrt::c_api {

enum class Extension_Type : int32_t { None = -1, Stream = 3, Layouts = 4 };
enum class Buffer_MemoryLayout_Type : int32_t { Tiled = 0 };
enum class HostBufferSemantics : int32_t {
  kImmutableOnlyDuringCall = 0,
  kMutableZeroCopy = 3
};
enum class NamedValue_Type : int32_t {
  kString,
  kInt64,
  kInt64List,
  kFloat,
  kBool
};

// Where a function is: its index in the table of the API or of an extension.
struct Function {
  const char* name;
  size_t slot;
  Extension_Type extension = Extension_Type::None;
};

// An extension's table of functions follows this.
struct Extension_Base {
  size_t struct_size;
  Extension_Type type;
  const Extension_Base* next;
};

// What most structs begin with. Plugin::Call fills in that of the arguments.
struct Header {
  size_t struct_size{};
  const Extension_Base* extension_start{};
};

struct ShortHeader {
  size_t struct_size{};
};

struct Api_Version {
  Header header{sizeof(Api_Version)};
  int major_version{};
  int minor_version{};
};

// The table of functions follows this.
struct Api {
  Header header{sizeof(Api)};
  Api_Version pjrt_api_version{};
};

struct NamedValue {
  Header header{sizeof(NamedValue)};
  const char* name{};
  size_t name_size{};
  NamedValue_Type type{};
  union {
    const char* string_value{};
    int64_t int64_value;
    const int64_t* int64_array_value;
    float float_value;
    bool bool_value;
  };
  size_t value_size{};
};

struct Program {
  Header header{sizeof(Program)};
  char* code{};
  size_t code_size{};
  const char* format{};
  size_t format_size{};
};

struct Buffer_MemoryLayout_Tiled {
  Header header{sizeof(Buffer_MemoryLayout_Tiled)};
  const int64_t* minor_to_major{};
  size_t minor_to_major_size{};
  const int64_t* tile_dims{};
  const size_t* tile_dim_sizes{};
  size_t num_tiles{};
};

// `tiled` is the largest member of a union.
struct Buffer_MemoryLayout {
  Header header{sizeof(Buffer_MemoryLayout)};
  Buffer_MemoryLayout_Tiled tiled{};
  Buffer_MemoryLayout_Type type{};
};

struct ExecuteOptions {
  Header header{sizeof(ExecuteOptions)};
  void* send_callbacks{};
  void* recv_callbacks{};
  size_t num_send_ops{};
  size_t num_recv_ops{};
  int launch_id{};
  const int64_t* non_donatable_input_indices{};
  size_t num_non_donatable_input_indices{};
  void* context{};
  const char* call_location{};
  size_t num_tasks{};
  int* task_ids{};
  int64_t* incarnation_ids{};
  void* multi_slice_config{};
  bool use_major_to_minor_data_layout_for_callbacks{};
  void* hlo_output_callbacks{};
  size_t num_hlo_output_callbacks{};
};

}  // namespace xla_bridge::pjrt::c_api

#endif  // PLUGIN_PJRT_C_API_H_
