// Turns the caller's views into tensors.
#include "base/tensor.h"

#include <cstdint>

#include "base/error.h"

namespace maskwise::detail {

Tensor arrange(const ConstView& view, const std::array<int, 4>& axes) {
  // Only a View, whose memory the caller lets us write, is ever written through this pointer.
  Tensor tensor{.data = static_cast<std::byte*>(const_cast<void*>(view.data)), .dtype = view.dtype};
  const Index element = size_of(view.dtype);
  for (int axis = 0; axis < 4; ++axis) {
    tensor.shape[axis] = axes[axis] < 0 ? 1 : view.shape[axes[axis]];
    tensor.strides[axis] = tensor.shape[axis] > 1 ? view.strides[axes[axis]] * element : 0;
  }
  if (tensor.elements() == 0) tensor.strides = {};  // Its address may be null.
  return tensor;
}

Tensor align_right(const ConstView& view) {
  return arrange(view, {view.rank - 4, view.rank - 3, view.rank - 2, view.rank - 1});
}

Tensor row_major(std::byte* data, DType dtype, const std::array<Index, 4>& shape) {
  return align_right(view(data, dtype, {shape[0], shape[1], shape[2], shape[3]}));
}

void check_view(const ConstView& view, std::string_view argument) {
  if (view.rank < 0 || view.rank > kMaxRank) {
    fail("attention: ", argument, " has ", view.rank, " axes; expected at most ", kMaxRank, ".");
  }
  bool empty = false;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] < 0) {
      fail("attention: ", argument, " has shape ", shape_text(view), "; sizes can't be negative.");
    }
    empty = empty || view.shape[axis] == 0;
  }
  if (empty) return;
  if (view.data == nullptr) fail("attention: ", argument, " has elements but a null address.");
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    fail("attention: the address of ", argument, " is not aligned for ", name(view.dtype), ".");
  }
}

void check_broadcast(const ConstView& view, const Shape& scores, std::string_view argument) {
  const Tensor tensor = align_right(view);
  const std::array sizes = {scores.batch, scores.heads, scores.queries, scores.keys};
  for (int axis = 0; axis < 4; ++axis) {
    if (tensor.shape[axis] == 1 || tensor.shape[axis] == sizes[axis]) continue;
    std::string advice = "Its axes line up from the right with (batch, heads, queries, keys).";
    if (view.rank == 2 && view.shape[0] == scores.batch && view.shape[1] == scores.keys) {
      advice = text("For one row of keys per batch entry, pass ", argument, "[:, None, None, :].");
    } else if (view.rank == 3 && view.shape[0] == scores.batch && axis == 1) {
      advice = text("For one matrix per batch entry, pass ", argument, "[:, None].");
    }
    fail("attention: ", argument, " has shape ", shape_text(view), ", which does not broadcast to ",
         shape_text(scores), ".\n", advice);
  }
}

Tensor over_scores(const ConstView& view, const Shape& scores, std::string_view argument) {
  check_view(view, argument);
  check_broadcast(view, scores, argument);
  Tensor tensor = align_right(view);
  for (int axis = 0; axis < 4; ++axis) {
    if (tensor.strides[axis] == 0) tensor.shape[axis] = std::min<Index>(tensor.shape[axis], 1);
  }
  return tensor;
}

std::string device_text(int device) { return device == kHost ? "the CPU" : text("cuda:", device); }

std::string shape_text(const ConstView& view) {
  std::string result = "(";
  for (int axis = 0; axis < view.rank; ++axis) {
    result += text(axis == 0 ? "" : ", ", view.shape[axis]);
  }
  return result + (view.rank == 1 ? ",)" : ")");
}

std::string shape_text(const Shape& shape) {
  return text("(", shape.batch, ", ", shape.heads, ", ", shape.queries, ", ", shape.keys, ")");
}

}  // namespace maskwise::detail
