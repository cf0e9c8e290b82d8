#include "plugin/pjrt/executable.h"

#include <algorithm>
#include <string>
#include <utility>

#include "plugin/dlpack/error.h"
#include "plugin/dlpack/platform.h"
#include "plugin/pjrt/event.h"
#include "plugin/pjrt/handle.h"
#include "plugin/pjrt/layout.h"

namespace xla_bridge::pjrt {
namespace {

// A serialized CompileOptionsProto.
constexpr std::string_view kCompileOptions =
    "\x1a\x0f"  // executable_build_options {
    "\x08\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"  //   device_ordinal: -1
    "\x20\x01"                                      //   num_replicas: 1
    "\x28\x01"                                      //   num_partitions: 1 }
    "\x20\x01";  // compile_portable_executable: true

PJRT_LoadedExecutable* Compile(const Client& client,
                               std::string_view stablehlo) {
  constexpr std::string_view kFormat = "mlir";
  std::string code(stablehlo);  // MLIR's parser reads the terminating null.
  c_api::Program program;
  program.code = code.data();
  program.code_size = code.size();
  program.format = kFormat.data();
  program.format_size = kFormat.size();
  return client.plugin()
      .Call(c_api::Client_Compile{{},
                                  client.raw(),
                                  &program,
                                  kCompileOptions.data(),
                                  kCompileOptions.size()})
      .executable;
}

Signature ReadSignature(const Plugin& plugin, PJRT_LoadedExecutable* loaded) {
  const Unique<PJRT_Executable, c_api::Executable_Destroy> executable(
      plugin.Call(c_api::LoadedExecutable_GetExecutable{{}, loaded}).executable,
      {plugin});
  c_api::Program program;
  const c_api::Executable_OptimizedProgram args{{}, executable.get(), &program};
  plugin.Call(args);  // With nowhere to write, it gives the size.
  std::string code(program.code_size, '\0');
  program.code = code.data();
  plugin.Call(args);
  Signature signature =
      ParseSignature(code, {program.format, program.format_size});

  // The plugin writes this many pointers, however much room we leave.
  const size_t outputs =
      plugin.Call(c_api::Executable_NumOutputs{{}, executable.get()})
          .num_outputs;
  if (outputs != signature.results.size()) {
    throw PluginError("Reading the compiled program", Code::kInternal,
                      StrCat("it has ", signature.results.size(),
                             " results, but its executable has ", outputs));
  }
  return signature;
}

std::string TypeName(DType dtype, const Dims& shape) {
  return StrCat(dtype.name(), " of shape ", ToString(shape));
}

// The donations of one run, which are undone unless it is queued.
class Donations {
 public:
  Donations() = default;
  Donations(const Donations&) = delete;
  Donations& operator=(const Donations&) = delete;
  ~Donations() {
    for (Handle* handle : begun_) handle->CancelDonation();
  }

  void Begin(const std::vector<std::shared_ptr<Handle>>& arguments,
             size_t index) {
    Handle& handle = *arguments[index];
    if (std::count(arguments.begin(), arguments.end(), arguments[index]) > 1) {
      Throw(ErrorKind::kInvalidTensor, "Cannot donate argument ", index,
            ": the same buffer is another argument too. Pass a copy as one of "
            "them.");
    }
    begun_.reserve(arguments.size());
    switch (handle.BeginDonation()) {
      case Handle::Donation::kBegun:
        return begun_.push_back(&handle);
      case Handle::Donation::kOnLoan:
        throw OnLoanError(StrCat("Cannot donate argument ", index,
                                 ": it is out on loan, and the program would "
                                 "overwrite what the borrower sees. Drop its "
                                 "views and capsules first, or pass a copy."));
      case Handle::Donation::kAlreadyDonated:
        Throw(ErrorKind::kInvalidTensor, "Argument ", index,
              " has been deleted or donated.");
    }
  }

  void Confirm() { begun_.clear(); }

 private:
  std::vector<Handle*> begun_;
};

}  // namespace

Executable::Executable(std::shared_ptr<Client> client,
                       std::string_view stablehlo)
    : client_(std::move(client)),
      // The deleter holds the client, so that it goes last whatever the order.
      loaded_(Compile(*client_, stablehlo),
              [client = client_](PJRT_LoadedExecutable* loaded) {
                client->plugin().CallOrReport(
                    c_api::LoadedExecutable_Destroy{{}, loaded});
              }),
      signature_(ReadSignature(client_->plugin(), loaded_.get())) {}

std::shared_ptr<Handle> Executable::CheckArgument(size_t index,
                                                  const Buffer& buffer,
                                                  const Device& device) const {
  const ArrayType& wanted = signature_.parameters[index].type;
  if (buffer.client()->raw() != client_->raw()) {
    Throw(ErrorKind::kDevice, "Argument ", index,
          " belongs to another client. Hand it to this one first.");
  }
  if (buffer.device().raw != device.raw) {
    Throw(ErrorKind::kDevice, "Argument ", index, " is on ",
          DeviceName(buffer.device().location), ", and the program runs on ",
          DeviceName(device.location), ". Copy it there first.");
  }
  if (buffer.dtype() != wanted.dtype || buffer.shape() != wanted.shape) {
    Throw(ErrorKind::kInvalidTensor, "Argument ", index, " is ",
          TypeName(buffer.dtype(), buffer.shape()), ", and the program takes ",
          TypeName(wanted.dtype, wanted.shape), ".");
  }
  std::shared_ptr<Handle> handle = buffer.TryPin();
  if (!handle) {
    Throw(ErrorKind::kInvalidTensor, "Argument ", index,
          " has been deleted or donated.");
  }
  const auto& [memory, layout] =
      handle->Locate(buffer.device(), wanted.shape.size());
  if (layout && !IsSameOrder(wanted.shape, layout->minor_to_major,
                             wanted.minor_to_major)) {
    Throw(ErrorKind::kInvalidTensor, "Argument ", index,
          " has the minor-to-major order ", ToString(layout->minor_to_major),
          ", and the program takes ", ToString(wanted.minor_to_major),
          ". A copy through a hand-off has the default order.");
  }
  if (memory != nullptr && !HostCanRead(device.location) &&
      wanted.in_host_memory == (memory == &buffer.device().memories.front())) {
    Throw(ErrorKind::kDevice, "Argument ", index, " is in ", memory->kind,
          " memory, and the program takes it in ",
          wanted.in_host_memory ? "host" : "device",
          " memory. Copy it there first.");
  }
  return handle;
}

std::vector<Buffer> Executable::Run(const std::vector<Buffer*>& arguments,
                                    const Device* device) const {
  const std::vector<Parameter>& parameters = signature_.parameters;
  if (arguments.size() != parameters.size() ||
      std::count(arguments.begin(), arguments.end(), nullptr) > 0) {
    throw std::invalid_argument(
        StrCat("The program takes ", parameters.size(), " buffers."));
  }
  if (device == nullptr) {
    const bool follows =
        !arguments.empty() && arguments[0]->client()->raw() == client_->raw();
    device = follows ? &arguments[0]->device() : &client_->devices().front();
  }
  const Device& on = client_->DeviceOf(device->raw);

  std::vector<std::shared_ptr<Handle>> handles;
  std::vector<PJRT_Buffer*> inputs;
  auto queued = std::make_shared<std::vector<Owner>>(1, loaded_);
  for (size_t i = 0; i < arguments.size(); ++i) {
    handles.push_back(CheckArgument(i, *arguments[i], on));
    inputs.push_back(handles[i]->raw());
    // A run that takes memory over is its writer, which the result's ready
    // event covers. As a reader it would block the host when the result moves.
    const std::shared_ptr<Backing>& backing = handles[i]->backing();
    const bool takes_over = parameters[i].donated_to && !backing->is_borrowed();
    queued->push_back(takes_over ? Owner(backing) : handles[i]->BeginRead());
  }

  Donations donations;
  std::vector<int64_t> borrowed;
  std::vector<std::shared_ptr<Backing>> reused(signature_.results.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<size_t> result = parameters[i].donated_to;
    if (!result) continue;
    donations.Begin(handles, i);
    // A GPU client would write to the lender's memory; this makes it copy.
    if (handles[i]->backing()->is_borrowed()) {
      borrowed.push_back(static_cast<int64_t>(i));
    } else {
      reused[*result] = handles[i]->backing();
    }
  }

  c_api::ExecuteOptions options;
  options.non_donatable_input_indices = borrowed.data();
  options.num_non_donatable_input_indices = borrowed.size();
  std::vector<PJRT_Buffer*> outputs(signature_.results.size());
  PJRT_Buffer* const* const input_list = inputs.data();
  PJRT_Buffer** const output_list = outputs.data();
  PJRT_Event* done = nullptr;
  const Plugin& plugin = client_->plugin();
  plugin.Call(c_api::LoadedExecutable_Execute{{},
                                              loaded_.get(),
                                              &options,
                                              &input_list,
                                              /*num_devices=*/1,
                                              inputs.size(),
                                              &output_list,
                                              &done,
                                              on.raw});
  donations.Confirm();

  // Nothing below throws a plugin's error: the results are now the only copy of
  // what was donated.
  Event(plugin, done).TrackWork(queued);
  std::vector<Buffer> results;
  results.reserve(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ArrayType& type = signature_.results[i];
    results.push_back(Buffer(client_, on, type.dtype, type.shape,
                             Handle::Own(client_, outputs[i], reused[i])));
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (parameters[i].donated_to) arguments[i]->Delete();
  }
  return results;
}

}  // namespace xla_bridge::pjrt
