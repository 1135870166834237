// All that a kernel sees of a mask.
#pragma once

#include <maskwise/plan.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/scratch.h"
#include "base/tensor.h"
#include "plan/key_sets.h"

namespace maskwise::detail {

constexpr bool has_pairs(const Shape& shape) {
  return shape.batch > 0 && shape.heads > 0 && shape.queries > 0 && shape.keys > 0;
}

struct RowId {
  Index batch;
  Index head;
  Index query;
};

/// Numbers each (batch, head, query). An axis along which rows don't differ has size 1.
struct RowGrid {
  std::array<Index, 3> shape{1, 1, 1};

  constexpr Index rows() const { return shape[0] * shape[1] * shape[2]; }

  constexpr Index index(RowId row) const {
    const Index batch = shape[0] == 1 ? 0 : row.batch;
    const Index head = shape[1] == 1 ? 0 : row.head;
    return (((batch * shape[1]) + head) * shape[2]) + (shape[2] == 1 ? 0 : row.query);
  }

  constexpr RowId id(Index row) const {
    return {row / (shape[1] * shape[2]), row / shape[2] % shape[1], row % shape[2]};
  }

  /// Whether `advance` has rows left. An empty grid has none, whichever axis is 0.
  constexpr bool holds(RowId row) const {
    return row.batch < shape[0] && row.head < shape[1] && row.query < shape[2];
  }

  /// Goes on to the row with the next number.
  void advance(RowId& row) const {
    if (++row.query < shape[2]) return;
    row.query = 0;
    if (++row.head < shape[1]) return;
    row.head = 0;
    ++row.batch;
  }
};

constexpr RowGrid grid_of(const Tensor& tensor) {
  return {{tensor.shape[0], tensor.shape[1], tensor.shape[2]}};
}

/// The spans of each row.
struct RowTable : RowGrid {
  std::vector<Index> starts{0};  // Row r has spans starts[r] to starts[r + 1].
  std::vector<Span> spans;

  Spans operator[](Index row) const {
    return {spans.data() + starts[row], spans.data() + starts[row + 1]};
  }

  /// Makes the spans added since the last call the next row.
  void end_row() { starts.push_back(std::ssize(spans)); }
};

/// The stored entries of a sparse array, row by row, with rising keys.
struct ListedEntries : RowGrid {
  std::vector<Index> starts;  // Row r has entries starts[r] to starts[r + 1].
  std::vector<Key> keys;
  std::vector<double> values;

  /// The row's entries whose keys lie in `range`.
  Range find(RowId row, Range range) const {
    const Index number = index(row);
    const auto end = keys.begin() + starts[number + 1];
    const auto first = std::lower_bound(keys.begin() + starts[number], end, range.begin);
    return {first - keys.begin(), std::lower_bound(first, end, range.end) - keys.begin()};
  }
};

/// An array that is added to the scores of visible pairs: either `values` or `listed`.
struct Bias {
  Tensor values{};
  std::shared_ptr<const Buffer> storage{};  // Null if `values` points into the caller's array.
  std::shared_ptr<const ListedEntries> listed{};
};

/// For a bias that goes by a pair's distance: its key's rank, less its query's anchor.
struct PlannedDistances {
  bool is_table = false;  // The call's bias is one. Otherwise the bias is -slope * |distance|.
  Bias slopes{};          // [B, H, 1, 1].
  RowGrid grid{};
  std::vector<Index> anchors{};  // For each row of the grid.
  std::vector<Key> ranks{};  // For each of its batch rows and each key. Empty if they are the keys.
};

struct GpuPlan;

struct PlanData {
  Shape shape;
  RowTable rows;  // Every span begins and ends with a visible key.
  KeySets sets;
  std::vector<Bias> biases;          // From float masks. Those that only hide are not here.
  std::vector<std::uint8_t> biased;  // For each row: does any bias have to be read?
  bool covers_call_bias = false;     // Was the call's own bias part of the planning?
  std::optional<PlannedDistances> distances;
  // Empty, or each token's position in a longer sequence, which dropout goes by.
  std::vector<Key> query_positions;
  std::vector<Key> key_positions;
  std::shared_ptr<const GpuPlan> gpu;  // If not null, it stands for all but the shape.
};

}  // namespace maskwise::detail
