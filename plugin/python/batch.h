// The hot loop. It shares or copies the plain host tensors of one hand-off, and
// leaves every other leaf, and every error, to the general hand-off in Python.
// Both ask the same planner.

#ifndef PLUGIN_PYTHON_BATCH_H_
#define PLUGIN_PYTHON_BATCH_H_

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "plugin/dlpack/ledger.h"
#include "plugin/dlpack/planner.h"
#include "plugin/python/intake.h"
#include "plugin/python/tree.h"

namespace xla_bridge {

// A framework, as the hot loop sees it.
struct Target {
  Capabilities capabilities;
  std::vector<Intake> intakes;  // For each CPU device id, if `keeps_cpu_ids`.
  bool keeps_cpu_ids;
  bool secures_loans;        // Whether to call `on_share`.
  nanobind::object narrows;  // () -> bool
  nanobind::object spread;   // (device, shape) -> Spread | None
};

// Where a `device` argument puts a tensor of one shape, all on CPU devices.
struct Spread {
  struct Block {
    int32_t cpu;
    Dims starts;
    Dims extents;
  };

  std::vector<Block> blocks;
  nanobind::object assemble;  // (list of results) -> result
};

class Batch {
 public:
  // `leaves` are `count` objects. `results` has a place for each, which stays
  // null unless the leaf is handed off.
  Batch(const Target& target, const Request& request, nanobind::handle device,
        const nanobind::object* leaves, nanobind::object* results, size_t count)
      : target_(target),
        request_(request),
        device_(device),
        leaves_(leaves),
        results_(results),
        count_(count) {}

  void Run(const TypeTable& types);

  // Has the side effects, once the whole hand-off has succeeded.
  void Commit() const;

 private:
  struct Peeked {
    Tensor tensor;
    nanobind::object on_share;  // Unless None, to be called with a shared leaf.
  };

  // A leaf's memory, or a block of it, for one device.
  struct Piece {
    Tensor source;
    DLDevice device;
    std::optional<Tensor> copy;
    bool checks_overflow;
  };

  struct Item {
    size_t index = 0;
    std::string_view lender;
    nanobind::object on_share;
    nanobind::object assemble;
    std::vector<Piece> pieces;
  };

  struct Tie {
    TensorInfo info;
    std::string_view lender;
    size_t index;
  };

  void AddLazy(nanobind::handle compute, const std::vector<size_t>& indexes);
  void Add(size_t index, std::string_view lender, Peeked peeked);
  bool IsTwin(size_t index, std::string_view lender, const TensorInfo& info);
  bool Plan(Tensor source, DLDevice device, Item& item) const;
  void CopyAndAdopt();
  void Adopt(Item& item);

  const Target& target_;
  const Request& request_;
  nanobind::handle device_;
  const nanobind::object* leaves_;
  nanobind::object* results_;
  size_t count_;

  std::vector<Item> waiting_;  // For their copies, which are made together.
  Item current_;  // A member, so that its pieces keep their capacity.
  std::vector<Tie> ties_;
  // An open hash table by address, of positions in `ties_` plus one.
  std::vector<uint32_t> tie_slots_;
  std::vector<std::pair<size_t, size_t>> twins_;  // A leaf and an earlier one.
  std::vector<std::pair<nanobind::object, size_t>> on_share_;
  std::vector<nanobind::object> lazy_names_;  // What a `lender` may point into.
  Tally shared_;
  Tally copied_;
};

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_BATCH_H_
