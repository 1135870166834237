// A mask expression bound to a shape, ready to be evaluated row by row.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "mask/span_algebra.h"
#include "plan/plan_data.h"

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
  return {grid.shape[0] != 1, grid.shape[1] != 1, grid.shape[2] != 1};
}

class Term {
 public:
  explicit Term(Axes axes) : axes_(axes) {}
  virtual ~Term() = default;

  Axes axes() const { return axes_; }
  /// Replaces `spans` by the keys that the row sees. It recurses, so its frames must stay small.
  virtual void evaluate(const RowId& row, std::vector<Span>& spans) = 0;

 private:
  Axes axes_;
};

using TermPointer = std::unique_ptr<Term>;
using SharedRows = std::shared_ptr<const RowTable>;

TermPointer table_term(SharedRows table);
TermPointer table_term(RowTable table);
TermPointer not_term(TermPointer operand, SpanAlgebra& algebra);
TermPointer any_term(std::vector<TermPointer> operands, SpanAlgebra& algebra);

/// An & that is being built. What it shows so far is all that its later operands need to read.
class Conjunction {
 public:
  Conjunction(const Shape& shape, SpanAlgebra& algebra) : shape_(&shape), algebra_(&algebra) {}

  void add(TermPointer operand);
  bool empty() const { return operands_.empty(); }
  Axes axes() const { return axes_; }

  /// Evaluates the operands, and keeps the result in their place. In a long chain, that is done
  /// only each time it has doubled, so the rows may show too much. The shape must have pairs.
  const SharedRows& rows();
  /// Leaves it empty.
  TermPointer take_term();

 private:
  const Shape* shape_;
  SpanAlgebra* algebra_;
  std::vector<TermPointer> operands_;
  Axes axes_;
  SharedRows rows_;            // Null, or the first operand's.
  std::size_t evaluated_ = 0;  // The operands that it stands for.
};

}  // namespace maskwise::detail
