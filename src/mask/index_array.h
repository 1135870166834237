// Reads a mask's lengths, ids or offsets, whatever their width and strides.
#pragma once

#include <maskwise/mask.h>

#include <limits>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/tensor.h"

namespace maskwise::detail {

ConstView view_of(const Indices& indices);

/// An index argument as one list for each batch row, or one list for all.
class IndexArray {
 public:
  enum class Holds : std::uint8_t {
    kNumbers,  // [] or [B]: each list is one number.
    kLists,    // [N] or [B, N].
  };

  IndexArray(const Indices& indices, Holds holds, Index batch, std::string_view mask,
             std::string_view argument);

  bool varies_by_batch() const { return tensor_.shape[0] > 1; }
  const Tensor& tensor() const { return tensor_; }
  int device() const { return view_.device; }
  Index size() const { return tensor_.shape[3]; }
  Index at(Index batch, Index index = 0) const { return tensor_.row(batch, 0, 0).integer(index); }

  /// Throws "mask: argument[entry] is value" and then `complaint`.
  template <class... Parts>
  [[noreturn]] void reject_entry(Index batch, Index index, const Parts&... complaint) const {
    fail(mask_, ": ", argument_, subscript(batch, index), " is ", at(batch, index), complaint...);
  }

  /// Throws "mask: argument has shape (...)" and then `complaint`.
  template <class... Parts>
  [[noreturn]] void reject_shape(const Parts&... complaint) const {
    fail(mask_, ": ", argument_, " has shape ", shape_text(view_), complaint...);
  }

 private:
  std::string subscript(Index batch, Index index) const;

  ConstView view_;
  Tensor tensor_;
  Holds holds_;
  std::string_view mask_;
  std::string_view argument_;
};

}  // namespace maskwise::detail
