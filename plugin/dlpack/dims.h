#ifndef PLUGIN_DLPACK_DIMS_H_
#define PLUGIN_DLPACK_DIMS_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace xla_bridge {

// A vector of extents or strides that allocates only for a high rank. In a
// large tree, allocations are most of the cost of a hand-off.
class Dims {
 public:
  using value_type = int64_t;

  Dims() = default;
  explicit Dims(size_t size) { resize(size); }
  Dims(std::initializer_list<int64_t> values)
      : Dims(values.begin(), values.end()) {}
  Dims(const int64_t* first, const int64_t* last)
      : Dims(static_cast<size_t>(last - first)) {
    std::copy(first, last, begin());
  }

  size_t size() const {
    return spilled_.empty() ? inline_size_ : spilled_.size();
  }
  bool empty() const { return size() == 0; }

  int64_t* data() {
    return spilled_.empty() ? inline_.data() : spilled_.data();
  }
  const int64_t* data() const {
    return spilled_.empty() ? inline_.data() : spilled_.data();
  }
  int64_t* begin() { return data(); }
  int64_t* end() { return data() + size(); }
  const int64_t* begin() const { return data(); }
  const int64_t* end() const { return data() + size(); }
  int64_t& operator[](size_t i) { return data()[i]; }
  int64_t operator[](size_t i) const { return data()[i]; }
  int64_t front() const { return *begin(); }
  int64_t& back() { return end()[-1]; }
  int64_t back() const { return end()[-1]; }

  // New elements are zero.
  void resize(size_t size) {
    if (spilled_.empty() && size <= kInline) {
      for (size_t i = inline_size_; i < size; ++i) inline_[i] = 0;
      inline_size_ = size;
      return;
    }
    if (spilled_.empty()) spilled_.assign(begin(), end());
    spilled_.resize(size);
    inline_size_ = 0;
  }
  void clear() { resize(0); }
  void push_back(int64_t value) {
    resize(size() + 1);
    back() = value;
  }

  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  bool operator!=(const Dims& other) const { return !(*this == other); }

 private:
  static constexpr size_t kInline = 4;

  std::array<int64_t, kInline> inline_{};
  size_t inline_size_ = 0;
  std::vector<int64_t> spilled_;  // Holds them all, unless it is empty.
};

}  // namespace xla_bridge

#endif  // PLUGIN_DLPACK_DIMS_H_
