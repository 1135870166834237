// A mask expression bound to a shape, ready to be evaluated row by row.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "mask/array_scan.h"
#include "mask/node.h"
#include "mask/span_algebra.h"

namespace maskwise::detail {

/// Whether rows differ by batch, by head and by query.
struct Axes {
  std::array<bool, 3> varies{};

  Axes operator|(const Axes& other) const {
    return {varies[0] || other.varies[0], varies[1] || other.varies[1],
            varies[2] || other.varies[2]};
  }

  RowGrid grid(const Shape& shape) const {
    return {
        {varies[0] ? shape.batch : 1, varies[1] ? shape.heads : 1, varies[2] ? shape.queries : 1}};
  }
};

inline Axes axes_of(const RowGrid& grid) {
  return {grid.shape[0] > 1, grid.shape[1] > 1, grid.shape[2] > 1};
}

class Term {
 public:
  virtual ~Term() = default;
  virtual Axes axes() const = 0;
  /// Replaces `spans` by the keys that the row sees.
  virtual void evaluate(RowId row, std::vector<Span>& spans) = 0;
};

/// Binds the & of `masks`. The biases met on the way are added to `plan`.
std::unique_ptr<Term> bind_terms(std::span<const Mask> masks, const Planning& planning,
                                 SpanAlgebra& algebra, PlanData& plan);

std::unique_ptr<Term> table_term(RowTable table);

}  // namespace maskwise::detail
