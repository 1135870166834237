// Four-axis arrays of any dtype and strides, on heap buffers without a byte to spare.
#pragma once

#include <maskwise/maskwise.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "support/random.h"

namespace maskwise::test {

/// Sizes or a position, in the order batch, head, token or query, feature or key.
using Axes = std::array<Index, 4>;

void for_each_position(const Axes& shape, const std::function<void(const Axes&)>& visit);

/// The row-major number of a position. Axes of size 1 broadcast.
Index flatten(const Axes& position, const Axes& shape);

inline Index count(const Axes& shape) { return shape[0] * shape[1] * shape[2] * shape[3]; }

inline Axes axes_of(const Shape& shape) {
  return {shape.batch, shape.heads, shape.queries, shape.keys};
}

/// How an array lies in memory.
struct Storage {
  std::array<int, 4> order = {0, 1, 2, 3};  ///< Outermost axis first.
  Axes gaps{};                              ///< Unused elements after each step along an axis.
  Axes directions = {1, 1, 1, 1};           ///< -1 reverses an axis, and 0 repeats one entry.
};

Storage random_storage(Random& random, bool may_repeat);

/// Copies share their memory. It starts with every bit set, which is NaN in each float type.
class Array {
 public:
  Array() = default;
  Array(DType dtype, const Axes& shape, const Storage& storage = {});

  DType dtype() const { return dtype_; }
  const Axes& shape() const { return shape_; }

  /// Axes of size 1 broadcast.
  double get(const Axes& position) const;
  void set(const Axes& position, double value);
  void fill(const std::function<double(const Axes&)>& value);
  std::vector<double> values() const;

  /// The named axes, in that order.
  View view(const std::vector<int>& axes = {0, 1, 2, 3}) const;
  View view(Layout layout) const;
  /// Leaves out the leading axes of size 1, down to `least_rank`.
  View short_view(int least_rank = 0) const;

  bool is_untouched() const;
  bool gaps_are_untouched() const;

 private:
  Index byte_offset(const Axes& position) const;

  DType dtype_ = DType::kFloat32;
  Axes shape_{};
  Axes strides_{};
  Index origin_ = 0;
  std::shared_ptr<std::vector<std::uint8_t>> bytes_;
};

}  // namespace maskwise::test
