// What each kind of mask node means for one row.
#include "mask/terms.h"

#include "mask/arguments.h"
#include "mask/float_layers.h"
#include "mask/predicate.h"
#include "mask/select.h"
#include "mask/sequences.h"
#include "mask/sparse_array.h"

namespace maskwise::detail {
namespace {

using TermPointer = std::unique_ptr<Term>;
using SharedSequences = std::shared_ptr<Sequences>;

/// A mask that depends only on where a query stands in its sequence. `append(row, place, spans)`
/// states it.
template <class Append>
class PlaceTerm final : public Term {
 public:
  PlaceTerm(SharedSequences sequences, Axes axes, Append append)
      : sequences_(std::move(sequences)), axes_(axes), append_(std::move(append)) {}

  Axes axes() const override {
    return axes_ | Axes{sequences_->varies_by_batch(), false, sequences_->varies_by_query()};
  }

  void evaluate(RowId row, std::vector<Span>& spans) override {
    spans.clear();
    if (const auto place = sequences_->locate(row)) append_(row, *place, spans);
  }

 private:
  SharedSequences sequences_;
  Axes axes_;
  Append append_;
};

template <class Append>
TermPointer place_term(const SharedSequences& sequences, Axes axes, Append append) {
  return std::make_unique<PlaceTerm<Append>>(sequences, axes, std::move(append));
}

/// Shows the keys at `positions(row, place)` in the query's sequence. Keys of other sequences in
/// between are left for the & that made the sequences to hide.
template <class Positions>
TermPointer positions_term(const SharedSequences& sequences, Axes axes, Positions positions) {
  return place_term(
      sequences, axes,
      [positions, &all = *sequences](RowId row, const Place& place, std::vector<Span>& spans) {
        const Range keys = all.keys_at(place, positions(row, place));
        if (!keys.empty()) spans.push_back(make_span(keys));
      });
}

class TableTerm final : public Term {
 public:
  explicit TableTerm(RowTable table) : table_(std::move(table)) {}

  Axes axes() const override { return axes_of(table_); }

  void evaluate(RowId row, std::vector<Span>& spans) override {
    const Spans stored = table_[table_.index(row)];
    spans.assign(stored.begin(), stored.end());
  }

 private:
  RowTable table_;
};

class NotTerm final : public Term {
 public:
  NotTerm(TermPointer operand, SpanAlgebra& algebra)
      : operand_(std::move(operand)), algebra_(algebra) {}

  Axes axes() const override { return operand_->axes(); }

  void evaluate(RowId row, std::vector<Span>& spans) override {
    operand_->evaluate(row, spans);
    algebra_.complement(spans);
  }

 private:
  TermPointer operand_;
  SpanAlgebra& algebra_;
};

template <class Chain>
class ChainTerm final : public Term {
 public:
  ChainTerm(std::vector<TermPointer> operands, SpanAlgebra& algebra)
      : operands_(std::move(operands)), algebra_(algebra) {}

  Axes axes() const override {
    Axes axes;
    for (const TermPointer& operand : operands_) axes = axes | operand->axes();
    return axes;
  }

  void evaluate(RowId row, std::vector<Span>& spans) override {
    operands_.front()->evaluate(row, spans);
    for (const TermPointer& operand : std::span(operands_).subspan(1)) {
      operand->evaluate(row, other_);
      if constexpr (std::is_same_v<Chain, All>) {
        algebra_.intersect(spans, other_);
      } else {
        algebra_.unite(spans, other_);
      }
    }
  }

 private:
  std::vector<TermPointer> operands_;
  SpanAlgebra& algebra_;
  std::vector<Span> other_;
};

/// What a node inherits from the nodes around it.
struct Scope {
  SharedSequences sequences;
  bool negated = false;
  bool is_nested = false;  // Under | or ~.
};

class Binder {
 public:
  Binder(const Planning& planning, SpanAlgebra& algebra, PlanData& plan)
      : planning_(planning), algebra_(algebra), plan_(plan) {}

  TermPointer bind_all(std::span<const Mask> masks, Scope scope) {
    std::vector<TermPointer> operands;
    std::vector<Sides> divisions = scope.sequences->divisions();
    for (const Mask& mask : masks) {
      if (const auto* division = as<Division>(mask)) {
        divisions.push_back(sides_of(*division, planning_.shape));
      }
    }
    if (divisions.size() > scope.sequences->divisions().size()) {
      scope.sequences = std::make_shared<Sequences>(std::move(divisions), planning_);
      operands.push_back(place_term(
          scope.sequences, {},
          [&all = *scope.sequences](RowId, const Place& place, std::vector<Span>& spans) {
            all.append_keys(place, spans);
          }));
    }
    for (const Mask& mask : masks) {
      if (mask.node() == nullptr || is_one_of<Division, Predicate>(mask)) continue;
      std::visit([&](const auto& node) { operands.push_back(bind(node, scope)); },
                 mask.node()->value);
    }
    // Predicates come last, and are asked only about the keys that the others leave.
    for (const Mask& mask : masks) {
      const auto* predicate = as<Predicate>(mask);
      if (predicate == nullptr || !has_pairs(planning_.shape)) continue;
      TermPointer others = intersection(std::exchange(operands, {}), scope);
      RowTable rows = scan_predicate(*predicate, keys_by_query(*others), planning_);
      operands.push_back(std::move(others));
      operands.push_back(table_term(std::move(rows)));
    }
    return intersection(std::move(operands), scope);
  }

 private:
  TermPointer intersection(std::vector<TermPointer> operands, const Scope& scope) {
    if (operands.empty()) {
      return positions_term(scope.sequences, {},
                            [](RowId, const Place&) { return Range{0, kUnbounded}; });
    }
    if (operands.size() == 1) return std::move(operands.front());
    return std::make_unique<ChainTerm<All>>(std::move(operands), algebra_);
  }

  /// For each query, or once for all, the hull of the keys that it sees in any batch row and head.
  std::vector<Range> keys_by_query(Term& term) const {
    const RowGrid grid = term.axes().grid(planning_.shape);
    std::vector<Range> keys(grid.shape[2]);
    std::vector<Span> spans;
    for (RowId row{}; grid.holds(row); grid.advance(row)) {
      term.evaluate(row, spans);
      keys[row.query] = hull(keys[row.query], hull(spans));
    }
    return keys;
  }

  static TermPointer bind(const Band& band, const Scope& scope) {
    return positions_term(scope.sequences, {false, false, true},
                          [band](RowId, const Place& place) { return band.positions(place); });
  }

  TermPointer bind(const Prefix& prefix, const Scope& scope) const {
    const IndexArray lengths = lengths_of(prefix, planning_.shape);
    if (!planning_.runtime.clamps_indices) check_prefix_entries(lengths);
    return positions_term(
        scope.sequences, {lengths.varies_by_batch(), false, false},
        [lengths](RowId row, const Place&) { return Range{0, lengths.at(row.batch)}; });
  }

  TermPointer bind(const Alibi& alibi, const Scope& scope) {
    const Tensor slopes = slopes_of(alibi, planning_.shape, !scope.is_nested && !plan_.alibi);
    Slopes& planned = plan_.alibi.emplace(Slopes{.slopes = copy_entries(slopes)});
    planned.grid = Axes{scope.sequences->varies_by_batch(), false, true}.grid(planning_.shape);
    for (Index row = 0; row < planned.grid.rows(); ++row) {
      const auto place =
          has_pairs(planning_.shape) ? scope.sequences->locate(planned.grid.id(row)) : std::nullopt;
      planned.anchors.push_back(!place ? 0
                                       : scope.sequences->keys_at(*place, {0, 1}).begin +
                                             aligned_position(*place, alibi.align));
    }
    return intersection({}, scope);
  }

  TermPointer bind(const Dense& dense, const Scope& scope) {
    const Tensor array =
        without_repeats(over_scores(dense.array, planning_.shape, "mask"), planning_.runtime);
    return bind_scanned(scan_array(array, {0, planning_.shape.keys}, planning_), scope);
  }

  TermPointer bind(const SparseArray& array, const Scope& scope) {
    return bind_scanned(scan_sparse(array, planning_), scope);
  }

  TermPointer bind(const Select& select, const Scope& /*scope*/) const {
    return table_term(scan_selection(select, planning_));
  }

  TermPointer bind_scanned(ScannedArray scanned, const Scope& scope) {
    // Another branch may show a pair that this array hides, and there it must add nothing.
    if (!scope.negated && std::ranges::any_of(scanned.levels, &Levels::nonzero_above)) {
      plan_.biases.push_back(copy_shown_entries(scanned, planning_.sets));
    }
    return table_term(std::move(scanned.rows));
  }

  TermPointer bind(const Not& negation, const Scope& scope) {
    return std::make_unique<NotTerm>(
        bind_all(conjuncts(negation.operand), {scope.sequences, !scope.negated, true}), algebra_);
  }

  TermPointer bind(const Any& any, const Scope& scope) {
    std::vector<TermPointer> operands;
    operands.reserve(any.operands.size());
    for (const Mask& mask : any.operands) {
      operands.push_back(bind_all(conjuncts(mask), {scope.sequences, scope.negated, true}));
    }
    return std::make_unique<ChainTerm<Any>>(std::move(operands), algebra_);
  }

  /// bind_all takes these apart itself.
  template <class Kind>
    requires std::is_same_v<Kind, All> || std::is_same_v<Kind, Division> ||
             std::is_same_v<Kind, Predicate>
  static TermPointer bind(const Kind& /*node*/, const Scope& /*scope*/) {
    throw std::logic_error("mask: a chain of & was not flattened.");
  }

  const Planning& planning_;
  SpanAlgebra& algebra_;
  PlanData& plan_;
};

}  // namespace

std::unique_ptr<Term> bind_terms(std::span<const Mask> masks, const Planning& planning,
                                 SpanAlgebra& algebra, PlanData& plan) {
  auto whole_rows = std::make_shared<Sequences>(std::vector<Sides>{}, planning);
  return Binder(planning, algebra, plan).bind_all(masks, {std::move(whole_rows)});
}

std::unique_ptr<Term> table_term(RowTable table) {
  return std::make_unique<TableTerm>(std::move(table));
}

}  // namespace maskwise::detail
