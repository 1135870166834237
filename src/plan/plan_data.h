// All that a kernel sees of a mask.
#pragma once

#include <maskwise/plan.h>

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/scratch.h"
#include "base/tensor.h"
#include "plan/key_sets.h"

namespace maskwise::detail {

struct RowId {
  Index batch;
  Index head;
  Index query;
};

/// The spans of each (batch, head, query). An axis along which rows don't differ has size 1.
struct RowTable {
  std::array<Index, 3> shape{1, 1, 1};
  std::vector<Index> starts{0};  // Row r has spans starts[r] to starts[r + 1].
  std::vector<Span> spans;

  Index rows() const { return shape[0] * shape[1] * shape[2]; }

  Index index(RowId row) const {
    const Index batch = shape[0] == 1 ? 0 : row.batch;
    const Index head = shape[1] == 1 ? 0 : row.head;
    return (((batch * shape[1]) + head) * shape[2]) + (shape[2] == 1 ? 0 : row.query);
  }

  RowId id(Index row) const {
    return {row / (shape[1] * shape[2]), row / shape[2] % shape[1], row % shape[2]};
  }

  Spans operator[](Index row) const {
    return {spans.data() + starts[row], spans.data() + starts[row + 1]};
  }

  /// Makes the spans added since the last call the next row.
  void end_row() { starts.push_back(std::ssize(spans)); }
};

/// An array that is added to the scores of visible pairs.
struct Bias {
  Tensor values;
  std::shared_ptr<const Buffer> storage;  // Null if `values` points into the caller's array.
};

struct PlanData {
  Shape shape;
  RowTable rows;  // Every span begins and ends with a visible key.
  KeySets sets;
  std::vector<Bias> biases;          // From float masks. Those that only hide are not here.
  std::vector<std::uint8_t> biased;  // For each row: does any bias have to be read?
  bool covers_call_bias = false;     // Was the call's own bias part of the planning?
};

}  // namespace maskwise::detail
