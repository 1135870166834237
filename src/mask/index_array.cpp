// Checks the type and shape of an index argument.
#include "mask/index_array.h"

namespace maskwise::detail {

ConstView view_of(const Indices& indices) {
  if (const auto* list = std::get_if<std::vector<Index>>(&indices.values)) {
    return view(list->data(), DType::kInt64, {std::ssize(*list)});
  }
  return std::get<ConstView>(indices.values);
}

IndexArray::IndexArray(const Indices& indices, Holds holds, Index batch, std::string_view mask,
                       std::string_view argument)
    : view_(view_of(indices)), holds_(holds), mask_(mask), argument_(argument) {
  check_view(view_, argument);
  if (is_float(view_.dtype) || view_.dtype == DType::kBool) {
    fail(mask, ": ", argument, " has dtype ", name(view_.dtype), "; expected integers.");
  }
  if (holds == Holds::kNumbers) {
    if (view_.rank > 1) {
      reject_shape(
          "; expected one number for each batch row. For an array of ones and zeros, pass ",
          "array[:, None, None, :] as the mask.");
    }
    tensor_ = arrange(view_, {view_.rank - 1, -1, -1, -1});
  } else {
    if (view_.rank < 1 || view_.rank > 2) {
      reject_shape("; expected one list, or one list for each batch row.");
    }
    tensor_ = arrange(view_, {view_.rank - 2, -1, -1, view_.rank - 1});
  }
  if (tensor_.shape[0] != 1 && tensor_.shape[0] != batch) {
    reject_shape(", but the batch size is ", batch, ".");
  }
}

std::string IndexArray::subscript(Index batch, Index index) const {
  if (view_.rank == 0) return "";
  if (!varies_by_batch()) batch = 0;
  if (view_.rank == 2) return text("[", batch, ", ", index, "]");
  return text("[", holds_ == Holds::kNumbers ? batch : index, "]");
}

}  // namespace maskwise::detail
