// The terms that join other terms by &, | and ~.
#include "mask/terms.h"

#include <span>
#include <utility>

#include "mask/span_union.h"

namespace maskwise::detail {
namespace {

/// Joining operands one by one copies the row each time, so longer chains go through a SpanUnion.
constexpr std::size_t kShortChain = 8;

Axes axes_of(const std::vector<TermPointer>& operands) {
  Axes axes;
  for (const TermPointer& operand : operands) axes = axes | operand->axes();
  return axes;
}

class EverythingTerm final : public Term {
 public:
  explicit EverythingTerm(Index keys) : Term({}), keys_(make_span({0, keys})) {}

  void evaluate(const RowId& /*row*/, std::vector<Span>& spans) override { spans.assign(1, keys_); }

 private:
  Span keys_;
};

class TableTerm final : public Term {
 public:
  explicit TableTerm(SharedRows table) : Term(detail::axes_of(*table)), table_(std::move(table)) {}

  void evaluate(const RowId& row, std::vector<Span>& spans) override {
    const Spans stored = (*table_)[table_->index(row)];
    spans.assign(stored.begin(), stored.end());
  }

 private:
  SharedRows table_;
};

class NotTerm final : public Term {
 public:
  NotTerm(TermPointer operand, SpanAlgebra& algebra)
      : Term(operand->axes()), operand_(std::move(operand)), algebra_(algebra) {}

  void evaluate(const RowId& row, std::vector<Span>& spans) override {
    operand_->evaluate(row, spans);
    algebra_.complement(spans);
  }

 private:
  TermPointer operand_;
  SpanAlgebra& algebra_;
};

template <bool kIsUnion>
class ShortChainTerm final : public Term {
 public:
  ShortChainTerm(std::vector<TermPointer> operands, SpanAlgebra& algebra)
      : Term(axes_of(operands)), operands_(std::move(operands)), algebra_(algebra) {}

  void evaluate(const RowId& row, std::vector<Span>& spans) override {
    operands_.front()->evaluate(row, spans);
    for (const TermPointer& operand : std::span(operands_).subspan(1)) {
      operand->evaluate(row, other_);
      kIsUnion ? algebra_.unite(spans, other_) : algebra_.intersect(spans, other_);
    }
  }

 private:
  std::vector<TermPointer> operands_;
  SpanAlgebra& algebra_;
  std::vector<Span> other_;
};

/// An intersection hides the union of what its operands hide.
template <bool kIsUnion>
class LongChainTerm final : public Term {
 public:
  LongChainTerm(std::vector<TermPointer> operands, SpanAlgebra& algebra)
      : Term(axes_of(operands)),
        operands_(std::move(operands)),
        algebra_(algebra),
        union_(algebra) {}

  void evaluate(const RowId& row, std::vector<Span>& spans) override {
    for (const TermPointer& operand : operands_) {
      operand->evaluate(row, spans);
      if (!kIsUnion) algebra_.complement(spans);
      union_.add(spans);
    }
    union_.take(spans);
    if (!kIsUnion) algebra_.complement(spans);
  }

 private:
  std::vector<TermPointer> operands_;
  SpanAlgebra& algebra_;
  SpanUnion union_;
};

template <bool kIsUnion>
TermPointer chain_term(std::vector<TermPointer> operands, SpanAlgebra& algebra) {
  if (operands.size() == 1) return std::move(operands.front());
  if (operands.size() <= kShortChain) {
    return std::make_unique<ShortChainTerm<kIsUnion>>(std::move(operands), algebra);
  }
  return std::make_unique<LongChainTerm<kIsUnion>>(std::move(operands), algebra);
}

}  // namespace

TermPointer table_term(SharedRows table) { return std::make_unique<TableTerm>(std::move(table)); }

TermPointer table_term(RowTable table) {
  return table_term(std::make_shared<const RowTable>(std::move(table)));
}

TermPointer not_term(TermPointer operand, SpanAlgebra& algebra) {
  return std::make_unique<NotTerm>(std::move(operand), algebra);
}

TermPointer any_term(std::vector<TermPointer> operands, SpanAlgebra& algebra) {
  return chain_term<true>(std::move(operands), algebra);
}

void Conjunction::add(TermPointer operand) {
  axes_ = axes_ | operand->axes();
  operands_.push_back(std::move(operand));
}

const SharedRows& Conjunction::rows() {
  const std::size_t added = operands_.size() - (rows_ ? 1 : 0);
  if (rows_ && (added == 0 || (evaluated_ > kShortChain && added < evaluated_))) return rows_;
  const std::size_t evaluated = evaluated_ + added;
  const TermPointer term = take_term();
  auto table = std::make_shared<RowTable>();
  table->shape = term->axes().grid(*shape_).shape;
  table->starts.reserve(table->rows() + 1);
  table->spans.reserve(table->rows());
  std::vector<Span> spans;
  for (RowId row{}; table->holds(row); table->advance(row)) {
    algebra_->begin_row(row.query);
    term->evaluate(row, spans);
    algebra_->tighten(spans);
    for (const Span& span : spans) table->spans.push_back(span);
    table->end_row();
  }
  add(table_term(table));
  evaluated_ = evaluated;
  return rows_ = std::move(table);
}

TermPointer Conjunction::take_term() {
  axes_ = {};
  rows_ = nullptr;
  evaluated_ = 0;
  if (operands_.empty()) return std::make_unique<EverythingTerm>(shape_->keys);
  return chain_term<false>(std::exchange(operands_, {}), *algebra_);
}

}  // namespace maskwise::detail
