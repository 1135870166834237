// Reads each row's list of keys.
#include "mask/select.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "mask/span_algebra.h"

namespace maskwise::detail {
namespace {

/// Expanded axes of the result have size 1.
Tensor check_indices(const ConstView& view, const Shape& shape) {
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

std::string subscript(int rank, RowId row, Index column) {
  const std::array place = {row.batch, row.head, row.query, column};
  std::string result;
  for (const Index index : std::span(place).last(rank)) {
    result += text(result.empty() ? "[" : ", ", index);
  }
  return result + "]";
}

}  // namespace

RowTable scan_selection(const Select& select, const Planning& planning) {
  const Tensor indices = check_indices(select.indices, planning.shape);
  const RowGrid grid = grid_of(indices);
  const Index key_count = planning.shape.keys;
  const auto for_each_key = [&](RowId id, const auto& use) {
    const Row row = indices.row(id.batch, id.head, id.query);
    with_integer_type(row.dtype, [&]<class Stored>(Stored) {
      for (Index column = 0; column < row.size; ++column) {
        const Stored key = row.at<Stored>(column);
        if (std::cmp_greater_equal(key, key_count)) {
          fail("select: indices", subscript(select.indices.rank, id, column), " is ", +key,
               ", but there are ", key_count, " keys. Expected an index below that, or -1 for a ",
               "blank.");
        }
        if (std::cmp_greater_equal(key, 0)) use(static_cast<Key>(key));
      }
    });
  };

  // Setting bits beats sorting until there are many words for each index.
  const Index words = divide_up(key_count, kWordBits);
  const bool uses_bits = words <= 8 * indices.shape[3];
  const auto fill = [&](Range rows, RowTable& table, KeySets& sets) {
    std::vector<Word> bits;
    std::vector<Key> keys;
    for (Index index = rows.begin; index < rows.end; ++index) {
      if (uses_bits) {
        bits.assign(words, 0);
        for_each_key(grid.id(index), [&](Key key) { bits[key >> 5] |= Word{1} << (key & 31); });
        append_bits(bits, 0, sets, table.spans);
      } else {
        keys.clear();
        for_each_key(grid.id(index), [&](Key key) { keys.push_back(key); });
        std::ranges::sort(keys);
        keys.erase(std::ranges::unique(keys).begin(), keys.end());
        append_list(keys, sets, table.spans);
      }
      table.end_row();
    }
  };
  return build_rows(grid, 40 + (5 * static_cast<double>(indices.shape[3])), planning, fill);
}

}  // namespace maskwise::detail
