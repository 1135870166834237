// Every message names the mask, its argument, what came and what was expected.
#include "mask/arguments.h"

namespace maskwise::detail {

IndexArray lengths_of(const Prefix& prefix, const Shape& shape) {
  return {prefix.lengths, IndexArray::Holds::kNumbers, shape.batch, "prefix", "lengths"};
}

IndexArray parents_of(const Tree& tree, const Shape& shape) {
  const IndexArray parents(tree.parents, IndexArray::Holds::kLists, shape.batch, "tree", "parents");
  if (parents.size() < shape.queries || parents.size() > shape.keys) {
    parents.reject_shape(", but there are ", shape.queries, " queries and ", shape.keys,
                         " keys. Expected an entry for each query, and at most one for each key.");
  }
  return parents;
}

Tensor indices_of(const Select& select, const Shape& shape) {
  const ConstView& view = select.indices;
  check_view(view, "indices");
  if (is_float(view.dtype) || view.dtype == DType::kBool) {
    fail("select: indices has dtype ", name(view.dtype),
         "; expected integers. An array with an entry for each pair is a mask as it is.");
  }
  Tensor indices = align_right(view);
  const std::array sizes = {shape.batch, shape.heads, shape.queries};
  for (int axis = 0; axis < 3; ++axis) {
    if (view.rank == 0 || (indices.shape[axis] != 1 && indices.shape[axis] != sizes[axis])) {
      const bool lacks_heads = view.rank == 3 && axis == 1 && view.shape[0] == shape.batch;
      fail("select: indices has shape ", shape_text(view), "; expected one that broadcasts to (",
           shape.batch, ", ", shape.heads, ", ", shape.queries, ", n), with n keys for each query.",
           lacks_heads ? "\nFor one table per batch entry, pass indices[:, None]." : "");
    }
    if (indices.strides[axis] == 0) indices.shape[axis] = std::min<Index>(indices.shape[axis], 1);
  }
  return indices;
}

Tensor slopes_of(const Distances& distances, const Shape& shape, bool is_alone) {
  if (!is_alone)
    fail("alibi and relative_bias: expected one of them once, and joined to the whole mask by &.");
  if (!distances.slopes) return {};
  const ConstView& view = *distances.slopes;
  check_view(view, "slopes");
  if (!is_float(view.dtype))
    fail("alibi: slopes has dtype ", name(view.dtype), "; expected floats.");
  const Tensor slopes = arrange(view, {view.rank - 2, view.rank - 1, -1, -1});
  if (view.rank < 1 || view.rank > 2 || slopes.shape[1] != shape.heads ||
      (slopes.shape[0] != 1 && slopes.shape[0] != shape.batch)) {
    fail("alibi: slopes has shape ", shape_text(view), "; expected (", shape.heads, ",) or (",
         shape.batch, ", ", shape.heads, "), one for each query head.");
  }
  return slopes;
}

void check_prefix_entries(const IndexArray& lengths) {
  for (Index batch = 0; batch < lengths.tensor().shape[0]; ++batch) {
    if (lengths.at(batch) < 0) lengths.reject_entry(batch, 0, "; expected 0 or more.");
  }
}

void check_index_entries(const Select& select, const Tensor& indices, Index keys) {
  const RowGrid grid = grid_of(indices);
  with_integer_type(indices.dtype, [&]<class Stored>(Stored) {
    for (RowId id{}; grid.holds(id) && indices.elements() > 0; grid.advance(id)) {
      const Row row = indices.row(id.batch, id.head, id.query);
      for (Index column = 0; column < row.size; ++column) {
        if (std::cmp_less(row.at<Stored>(column), keys)) continue;
        const std::array place = {id.batch, id.head, id.query, column};
        std::string subscript;
        for (const Index index : std::span(place).last(select.indices.rank)) {
          subscript += text(subscript.empty() ? "" : ", ", index);
        }
        fail("select: indices[", subscript, "] is ", +row.at<Stored>(column), ", but there are ",
             keys, " keys. Expected an index below that, or -1 for a blank.");
      }
    }
  });
}

}  // namespace maskwise::detail
