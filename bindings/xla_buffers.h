// Reads a handler's buffers as views, in order, for one sample of the axes that vmap added.
#pragma once

#include <maskwise/view.h>
#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

namespace maskwise::python {

using Buffers = std::vector<std::optional<xla::ffi::AnyBuffer>>;

inline DType dtype_of(const xla::ffi::AnyBuffer& buffer) {
  using enum xla::ffi::DataType;
  // In the order of DType.
  constexpr std::array kTypes = {PRED, S8, U8, S16, U16, S32, U32, S64, U64, F16, BF16, F32, F64};
  const auto code = std::ranges::find(kTypes, buffer.element_type()) - kTypes.begin();
  if (code == std::ssize(kTypes)) throw std::invalid_argument("attention: unknown dtype.");
  return static_cast<DType>(code);
}

class BufferReader {
 public:
  /// `sample` has an index for each leading axis. An axis of size 1 serves every index.
  BufferReader(const Buffers& buffers, std::span<const std::int64_t> sample, int device)
      : buffers_(buffers), sample_(sample), device_(device) {}

  std::optional<View> next_optional() {
    const auto& buffer = buffers_.at(position_++);
    return buffer ? std::optional(view_of(*buffer)) : std::nullopt;
  }

  View next() {
    const std::optional<View> found = next_optional();
    if (!found) throw std::invalid_argument("attention: a required array is missing.");
    return *found;
  }

 private:
  View view_of(const xla::ffi::AnyBuffer& buffer) const {
    const auto sizes = buffer.dimensions();
    const auto mapped = static_cast<int>(sample_.size());
    View result;
    result.dtype = dtype_of(buffer);
    result.device = device_;
    result.rank = static_cast<int>(sizes.size()) - mapped;
    if (result.rank < 0 || result.rank > kMaxRank) {
      throw std::invalid_argument("attention: an array has too few or too many axes.");
    }
    std::int64_t stride = 1;
    for (int axis = result.rank - 1; axis >= 0; --axis) {
      result.shape[axis] = sizes[mapped + axis];
      result.strides[axis] = stride;
      stride *= result.shape[axis];
    }
    std::int64_t offset = 0;
    for (int axis = mapped - 1; axis >= 0; --axis) {
      if (sizes[axis] > 1) offset += sample_[axis] * stride;
      stride *= sizes[axis];
    }
    result.data = static_cast<const std::byte*>(buffer.untyped_data()) +
                  (offset * xla::ffi::ByteWidth(buffer.element_type()));
    return result;
  }

  const Buffers& buffers_;
  std::span<const std::int64_t> sample_;
  int device_;
  std::size_t position_ = 0;
};

}  // namespace maskwise::python
