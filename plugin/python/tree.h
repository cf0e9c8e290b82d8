// Pytrees, taken apart and put together again with their types and key order.

#ifndef PLUGIN_PYTHON_TREE_H_
#define PLUGIN_PYTHON_TREE_H_

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "plugin/dlpack/tensor_info.h"

namespace xla_bridge {

// A Python type whose instances are tensors.
struct TensorType {
  nanobind::object type;
  std::string framework;
  nanobind::object peek;  // See batch.cc. None if there is no fast path.
  Access access;          // The most that a loan of one allows.
  const DLPackExchangeAPI* exchange_api;
};

// Tells tensors from containers. It learns of tensor types from `open_node`,
// which it calls for each object of a type that it does not know.
class TypeTable {
 public:
  explicit TypeTable(nanobind::object open_node)
      : open_node_(std::move(open_node)) {}

  // Keeps an existing row, since Find hands out pointers to them.
  void Add(nanobind::object type, std::string framework, nanobind::object peek,
           Access access);

  // Null unless the exact type of `object` was added.
  const TensorType* Find(nanobind::handle object) const;

  // None for a leaf, else `(children, labels, rebuild)`.
  nanobind::object Open(nanobind::handle object) const {
    return open_node_(object);
  }

 private:
  nanobind::object open_node_;
  std::unordered_map<PyObject*, TensorType> rows_;
};

// Whether `object` is None or a built-in scalar, and so certainly no tensor.
bool IsPlainValue(nanobind::handle object);

class Tree {
 public:
  // Deeper trees, and so cyclic ones, raise ValueError.
  static constexpr int kMaxDepth = 1000;

  Tree(nanobind::handle root, const TypeTable& types);

  const std::vector<nanobind::object>& leaves() const { return leaves_; }

  // The same tree around other leaves.
  nanobind::object Rebuild(const std::vector<nanobind::object>& leaves) const;

  // For each leaf, the way to it from the root: "['layers'][0].bias".
  std::vector<std::string> Paths() const;

 private:
  enum class Kind : uint8_t { kLeaf, kList, kTuple, kDict, kOther };

  struct Node {
    Kind kind;
    size_t arity;
    nanobind::object detail;  // A dict's keys, or what `open_node` returned.
  };

  struct Cursor {
    size_t node = 0;
    size_t leaf = 0;
  };

  void Add(nanobind::handle object, const TypeTable& types, int depth);
  nanobind::object Build(const std::vector<nanobind::object>& leaves,
                         Cursor& at) const;
  void AddPaths(const std::string& prefix, size_t& at,
                std::vector<std::string>& paths) const;

  std::vector<Node> nodes_;  // Each before its children.
  std::vector<nanobind::object> leaves_;
};

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_TREE_H_
