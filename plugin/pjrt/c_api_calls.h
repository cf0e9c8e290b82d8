// The arguments and results of each PJRT function that we call; see c_api.h.

#ifndef PLUGIN_PJRT_C_API_CALLS_H_
#define PLUGIN_PJRT_C_API_CALLS_H_

#include <cstddef>
#include <cstdint>

#include "plugin/pjrt/c_api.h"

namespace xla_bridge::pjrt::c_api {

// This and the next return void. Every other function returns a PJRT_Error*.
struct Error_Destroy {
  static constexpr Function kFunction{"PJRT_Error_Destroy", 0};
  Header header{};
  PJRT_Error* error{};
};

struct Error_Message {
  static constexpr Function kFunction{"PJRT_Error_Message", 1};
  Header header{};
  const PJRT_Error* error{};
  const char* message{};
  size_t message_size{};
};

struct Error_GetCode {
  static constexpr Function kFunction{"PJRT_Error_GetCode", 2};
  Header header{};
  const PJRT_Error* error{};
  int32_t code{};
};

struct Plugin_Initialize {
  static constexpr Function kFunction{"PJRT_Plugin_Initialize", 3};
  Header header{};
};

struct Event_Destroy {
  static constexpr Function kFunction{"PJRT_Event_Destroy", 5};
  Header header{};
  PJRT_Event* event{};
};

struct Event_IsReady {
  static constexpr Function kFunction{"PJRT_Event_IsReady", 6};
  Header header{};
  PJRT_Event* event{};
  bool is_ready{};
};

struct Event_Await {
  static constexpr Function kFunction{"PJRT_Event_Await", 8};
  Header header{};
  PJRT_Event* event{};
};

struct Event_OnReady {
  static constexpr Function kFunction{"PJRT_Event_OnReady", 9};
  Header header{};
  PJRT_Event* event{};
  void (*callback)(PJRT_Error*, void*){};
  void* user_arg{};
};

struct Client_Create {
  static constexpr Function kFunction{"PJRT_Client_Create", 10};
  Header header{};
  const NamedValue* create_options{};
  size_t num_options{};
  void* kv_get_callback{};
  void* kv_get_user_arg{};
  void* kv_put_callback{};
  void* kv_put_user_arg{};
  PJRT_Client* client{};
  void* kv_try_get_callback{};
  void* kv_try_get_user_arg{};
};

struct Client_Destroy {
  static constexpr Function kFunction{"PJRT_Client_Destroy", 11};
  Header header{};
  PJRT_Client* client{};
};

struct Client_PlatformName {
  static constexpr Function kFunction{"PJRT_Client_PlatformName", 12};
  Header header{};
  PJRT_Client* client{};
  const char* platform_name{};
  size_t platform_name_size{};
};

struct Client_AddressableDevices {
  static constexpr Function kFunction{"PJRT_Client_AddressableDevices", 16};
  Header header{};
  PJRT_Client* client{};
  PJRT_Device* const* addressable_devices{};
  size_t num_addressable_devices{};
};

struct Client_Compile {
  static constexpr Function kFunction{"PJRT_Client_Compile", 20};
  Header header{};
  PJRT_Client* client{};
  const Program* program{};
  const char* compile_options{};
  size_t compile_options_size{};
  PJRT_LoadedExecutable* executable{};
};

struct Client_BufferFromHostBuffer {
  static constexpr Function kFunction{"PJRT_Client_BufferFromHostBuffer", 22};
  Header header{};
  PJRT_Client* client{};
  const void* data{};
  int32_t type{};
  const int64_t* dims{};
  size_t num_dims{};
  const int64_t* byte_strides{};
  size_t num_byte_strides{};
  HostBufferSemantics host_buffer_semantics{};
  PJRT_Device* device{};
  PJRT_Memory* memory{};
  Buffer_MemoryLayout* device_layout{};
  PJRT_Event* done_with_host_buffer{};
  PJRT_Buffer* buffer{};
};

struct Client_CreateViewOfDeviceBuffer {
  static constexpr Function kFunction{"PJRT_Client_CreateViewOfDeviceBuffer",
                                      93};
  Header header{};
  PJRT_Client* client{};
  void* device_buffer_ptr{};
  const int64_t* dims{};
  size_t num_dims{};
  int32_t element_type{};
  Buffer_MemoryLayout* layout{};
  PJRT_Device* device{};
  void (*on_delete_callback)(void*, void*){};
  void* on_delete_callback_arg{};
  intptr_t stream{};
  PJRT_Buffer* buffer{};
  PJRT_Memory* memory{};
};

struct DeviceDescription_Id {
  static constexpr Function kFunction{"PJRT_DeviceDescription_Id", 23};
  Header header{};
  PJRT_DeviceDescription* device_description{};
  int id{};
};

struct DeviceDescription_Kind {
  static constexpr Function kFunction{"PJRT_DeviceDescription_Kind", 26};
  Header header{};
  PJRT_DeviceDescription* device_description{};
  const char* device_kind{};
  size_t device_kind_size{};
};

struct Device_GetDescription {
  static constexpr Function kFunction{"PJRT_Device_GetDescription", 29};
  Header header{};
  PJRT_Device* device{};
  PJRT_DeviceDescription* device_description{};
};

struct Device_LocalHardwareId {
  static constexpr Function kFunction{"PJRT_Device_LocalHardwareId", 31};
  Header header{};
  PJRT_Device* device{};
  int local_hardware_id{};
};

struct Device_AddressableMemories {
  static constexpr Function kFunction{"PJRT_Device_AddressableMemories", 32};
  Header header{};
  PJRT_Device* device{};
  PJRT_Memory* const* memories{};
  size_t num_memories{};
};

struct Device_DefaultMemory {
  static constexpr Function kFunction{"PJRT_Device_DefaultMemory", 33};
  Header header{};
  PJRT_Device* device{};
  PJRT_Memory* memory{};
};

struct Memory_Kind {
  static constexpr Function kFunction{"PJRT_Memory_Kind", 36};
  Header header{};
  PJRT_Memory* memory{};
  const char* kind{};
  size_t kind_size{};
};

struct Executable_Destroy {
  static constexpr Function kFunction{"PJRT_Executable_Destroy", 40};
  Header header{};
  PJRT_Executable* executable{};
};

struct Executable_NumOutputs {
  static constexpr Function kFunction{"PJRT_Executable_NumOutputs", 44};
  Header header{};
  PJRT_Executable* executable{};
  size_t num_outputs{};
};

struct Executable_OptimizedProgram {
  static constexpr Function kFunction{"PJRT_Executable_OptimizedProgram", 48};
  Header header{};
  PJRT_Executable* executable{};
  Program* program{};
};

struct LoadedExecutable_Destroy {
  static constexpr Function kFunction{"PJRT_LoadedExecutable_Destroy", 50};
  Header header{};
  PJRT_LoadedExecutable* executable{};
};

struct LoadedExecutable_GetExecutable {
  static constexpr Function kFunction{"PJRT_LoadedExecutable_GetExecutable",
                                      51};
  Header header{};
  PJRT_LoadedExecutable* loaded_executable{};
  PJRT_Executable* executable{};
};

struct LoadedExecutable_Execute {
  static constexpr Function kFunction{"PJRT_LoadedExecutable_Execute", 55};
  Header header{};
  PJRT_LoadedExecutable* executable{};
  ExecuteOptions* options{};
  PJRT_Buffer* const* const* argument_lists{};
  size_t num_devices{};
  size_t num_args{};
  PJRT_Buffer** const* output_lists{};
  PJRT_Event** device_complete_events{};
  PJRT_Device* execute_device{};
};

struct Buffer_Destroy {
  static constexpr Function kFunction{"PJRT_Buffer_Destroy", 58};
  Header header{};
  PJRT_Buffer* buffer{};
};

struct Buffer_ElementType {
  static constexpr Function kFunction{"PJRT_Buffer_ElementType", 59};
  Header header{};
  PJRT_Buffer* buffer{};
  int32_t type{};
};

struct Buffer_Dimensions {
  static constexpr Function kFunction{"PJRT_Buffer_Dimensions", 60};
  Header header{};
  PJRT_Buffer* buffer{};
  const int64_t* dims{};
  size_t num_dims{};
};

struct Buffer_DynamicDimensionIndices {
  static constexpr Function kFunction{"PJRT_Buffer_DynamicDimensionIndices",
                                      62};
  Header header{};
  PJRT_Buffer* buffer{};
  const size_t* dynamic_dim_indices{};
  size_t num_dynamic_dims{};
};

struct Buffer_GetMemoryLayout {
  static constexpr Function kFunction{"PJRT_Buffer_GetMemoryLayout", 63};
  Header header{};
  PJRT_Buffer* buffer{};
  Buffer_MemoryLayout layout{};
};

struct Buffer_Device {
  static constexpr Function kFunction{"PJRT_Buffer_Device", 65};
  Header header{};
  PJRT_Buffer* buffer{};
  PJRT_Device* device{};
};

struct Buffer_Memory {
  static constexpr Function kFunction{"PJRT_Buffer_Memory", 66};
  Header header{};
  PJRT_Buffer* buffer{};
  PJRT_Memory* memory{};
};

struct Buffer_IsDeleted {
  static constexpr Function kFunction{"PJRT_Buffer_IsDeleted", 68};
  Header header{};
  PJRT_Buffer* buffer{};
  bool is_deleted{};
};

struct Buffer_CopyToDevice {
  static constexpr Function kFunction{"PJRT_Buffer_CopyToDevice", 69};
  Header header{};
  PJRT_Buffer* buffer{};
  PJRT_Device* dst_device{};
  PJRT_Buffer* dst_buffer{};
};

struct Buffer_ToHostBuffer {
  static constexpr Function kFunction{"PJRT_Buffer_ToHostBuffer", 70};
  Header header{};
  PJRT_Buffer* src{};
  Buffer_MemoryLayout* host_layout{};
  void* dst{};
  size_t dst_size{};
  PJRT_Event* event{};
};

struct Buffer_ReadyEvent {
  static constexpr Function kFunction{"PJRT_Buffer_ReadyEvent", 72};
  Header header{};
  PJRT_Buffer* buffer{};
  PJRT_Event* event{};
};

struct Buffer_IncreaseExternalReferenceCount {
  static constexpr Function kFunction{
      "PJRT_Buffer_IncreaseExternalReferenceCount", 74};
  Header header{};
  PJRT_Buffer* buffer{};
};

struct Buffer_DecreaseExternalReferenceCount {
  static constexpr Function kFunction{
      "PJRT_Buffer_DecreaseExternalReferenceCount", 75};
  Header header{};
  PJRT_Buffer* buffer{};
};

struct Buffer_OpaqueDeviceMemoryDataPointer {
  static constexpr Function kFunction{
      "PJRT_Buffer_OpaqueDeviceMemoryDataPointer", 76};
  Header header{};
  PJRT_Buffer* buffer{};
  void* device_memory_ptr{};
};

struct Buffer_CopyToMemory {
  static constexpr Function kFunction{"PJRT_Buffer_CopyToMemory", 92};
  Header header{};
  PJRT_Buffer* buffer{};
  PJRT_Memory* dst_memory{};
  PJRT_Buffer* dst_buffer{};
};

struct Get_Stream_For_External_Ready_Events {
  static constexpr Function kFunction{
      "PJRT_Get_Stream_For_External_Ready_Events", 0, Extension_Type::Stream};
  ShortHeader header{};
  PJRT_Device* device{};
  intptr_t stream{};
};

struct Wait_Until_Buffer_Ready_On_Stream {
  static constexpr Function kFunction{"PJRT_Wait_Until_Buffer_Ready_On_Stream",
                                      1, Extension_Type::Stream};
  ShortHeader header{};
  intptr_t stream{};
  PJRT_Buffer* buffer{};
};

struct Layouts_MemoryLayout_Destroy {
  static constexpr Function kFunction{"PJRT_Layouts_MemoryLayout_Destroy", 0,
                                      Extension_Type::Layouts};
  Header header{};
  PJRT_Layouts_MemoryLayout* layout{};
};

struct Layouts_MemoryLayout_Serialize {
  static constexpr Function kFunction{"PJRT_Layouts_MemoryLayout_Serialize", 1,
                                      Extension_Type::Layouts};
  Header header{};
  PJRT_Layouts_MemoryLayout* layout{};
  const char* serialized_bytes{};
  size_t serialized_bytes_size{};
  PJRT_Layouts_SerializedLayout* serialized_layout{};
  void (*serialized_layout_deleter)(PJRT_Layouts_SerializedLayout*){};
};

struct Layouts_PJRT_Buffer_MemoryLayout {
  static constexpr Function kFunction{"PJRT_Layouts_PJRT_Buffer_MemoryLayout",
                                      3, Extension_Type::Layouts};
  Header header{};
  PJRT_Buffer* buffer{};
  PJRT_Layouts_MemoryLayout* layout{};
};

}  // namespace xla_bridge::pjrt::c_api

#endif  // PLUGIN_PJRT_C_API_CALLS_H_
