#ifndef PLUGIN_PJRT_EXECUTABLE_H_
#define PLUGIN_PJRT_EXECUTABLE_H_

#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "plugin/pjrt/buffer.h"
#include "plugin/pjrt/client.h"
#include "plugin/pjrt/signature.h"

namespace xla_bridge::pjrt {

// A buffer cannot be donated, because other code still views its memory.
class OnLoanError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A program that runs on any one device of its client. Thread-safe.
class Executable {
 public:
  // `stablehlo` is an MLIR module, as text or bytecode, with a function `main`.
  Executable(std::shared_ptr<Client> client, std::string_view stablehlo);

  const std::shared_ptr<Client>& client() const { return client_; }
  const Signature& signature() const { return signature_; }

  // Queues a run on `device`, by default that of the arguments or else the
  // client's first, and does not wait for it.
  //
  // The arguments that the signature donates are deleted. The results reuse
  // their memory, unless that is on loan from other code. One that is out on
  // loan is an OnLoanError. No argument changes if any is refused.
  std::vector<Buffer> Run(const std::vector<Buffer*>& arguments,
                          const Device* device = nullptr) const;

 private:
  std::shared_ptr<Handle> CheckArgument(size_t index, const Buffer& buffer,
                                        const Device& device) const;

  std::shared_ptr<Client> client_;
  std::shared_ptr<PJRT_LoadedExecutable> loaded_;  // Queued runs hold it too.
  Signature signature_;
};

}  // namespace xla_bridge::pjrt

#endif  // PLUGIN_PJRT_EXECUTABLE_H_
