// The library's own form of an array: four axes in a fixed order, with strides in bytes.
#pragma once

#include <maskwise/plan.h>
#include <maskwise/view.h>

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/dtype.h"
#include "base/host_device.h"
#include "base/range.h"

namespace maskwise::detail {

/// The last axis of a tensor.
struct Row {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Index size = 0;
  Index stride = 0;

  constexpr Row part(Range range) const {
    return {data + (range.begin * stride), dtype, range.size(), stride};
  }

  template <class Element>
  MASKWISE_HOST_DEVICE Element& at(Index index) const {
    return *reinterpret_cast<Element*>(data + (index * stride));
  }

  /// An entry of any float type, as a T.
  template <class T>
  MASKWISE_HOST_DEVICE T get(Index index) const {
    return with_float_type(dtype,
                           [&]<class Stored>(Stored) { return convert<T>(at<Stored>(index)); });
  }

  template <class T>
  MASKWISE_HOST_DEVICE void set(Index index, T value) const {
    with_float_type(dtype,
                    [&]<class Stored>(Stored) { at<Stored>(index) = convert<Stored>(value); });
  }

  /// An entry of any integer type. Unsigned values past the largest Index saturate.
  MASKWISE_HOST_DEVICE Index integer(Index index) const {
    return with_integer_type(dtype, [&]<class Stored>(Stored) {
      const Stored value = at<Stored>(index);
      constexpr Index kLargest = std::numeric_limits<Index>::max();
      return std::cmp_greater(value, kLargest) ? kLargest : static_cast<Index>(value);
    });
  }
};

inline Row row_over(std::span<double> values) {
  return {reinterpret_cast<std::byte*>(values.data()), DType::kFloat64, std::ssize(values),
          sizeof(double)};
}

/// [batch, head, token, last]. An axis of size 1 has stride 0, so any index broadcasts along it.
struct Tensor {
  std::byte* data = nullptr;  // Null for an optional tensor that was not given.
  DType dtype = DType::kFloat32;
  std::array<Index, 4> shape{};
  std::array<Index, 4> strides{};

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr Index elements() const { return shape[0] * shape[1] * shape[2] * shape[3]; }

  constexpr Row row(Index batch, Index head, Index token) const {
    return {data + (batch * strides[0]) + (head * strides[1]) + (token * strides[2]), dtype,
            shape[3], strides[3]};
  }
};

/// Axis i of the result is axis `axes[i]` of the view, or a new one of size 1 where that is
/// negative.
Tensor arrange(const ConstView& view, const std::array<int, 4>& axes);

/// Lines the view's axes up with the last ones, as broadcasting does.
Tensor align_right(const ConstView& view);

/// A row-major tensor over `data`.
Tensor row_major(std::byte* data, DType dtype, const std::array<Index, 4>& shape);

/// Throws unless the view's rank, sizes and address are usable.
void check_view(const ConstView& view, std::string_view argument);

/// Throws unless the view's shape broadcasts to the scores.
void check_broadcast(const ConstView& view, const Shape& scores, std::string_view argument);

/// Checks that a mask or bias broadcasts to the scores. Expanded axes of the result have size 1.
Tensor over_scores(const ConstView& view, const Shape& scores, std::string_view argument);

std::string device_text(int device);
std::string shape_text(const ConstView& view);
std::string shape_text(const Shape& shape);

}  // namespace maskwise::detail
