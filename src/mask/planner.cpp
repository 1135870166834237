// Evaluates a mask for every row that can differ from the others.
#include "mask/planner.h"

#include "base/parallel.h"
#include "mask/bias_copy.h"
#include "mask/binder.h"
#include "mask/float_sum.h"
#include "mask/sparse_array.h"

namespace maskwise {
namespace detail {
namespace {

class Planner {
 public:
  Planner(const PlanRequest& request, PlanData& plan)
      : request_(request),
        plan_(plan),
        planning_{plan.shape, request.runtime, request.scanner, plan.sets},
        algebra_(plan.sets, plan.shape.keys),
        shown_(plan.shape, algebra_) {}

  void plan_mask(const Mask& mask) {
    const SplitMask split = split_floats(mask);
    std::vector<Tensor> arrays;
    for (const Mask& array : split.floats) {
      if (const auto* dense = as<Dense>(array)) {
        arrays.push_back(over_scores(dense->array, plan_.shape, "mask"));
      } else {
        floats_.push_back(scan_sparse(*as<SparseArray>(array), planning_));
      }
    }
    if (entries_of(split.rest) > 0 && has_pairs(plan_.shape)) apply_infinities();
    const std::vector<ScannedArray> nested =
        bind_mask(split.rest, shown_, planning_, algebra_, plan_);
    if (!has_pairs(plan_.shape)) {
      plan_.rows.end_row();
      plan_.biased.push_back(0);
      return;
    }

    for (const Tensor& array : arrays) scan_floats(array);
    if (request_.call_bias) scan_floats(request_.call_bias);
    FloatSum sum(std::move(floats_), planning_, algebra_);
    fill_rows(sum, [all = !nested.empty() || plan_.distances](RowId) { return all; });
    for (const ScannedArray& array : nested) {
      plan_.biases.push_back(
          copy_shown_entries(array.entries, array.levels, plan_.rows, plan_.sets));
    }
    for (std::size_t index = 0; index < split.floats.size(); ++index) {
      if (!sum.is_added(index)) continue;
      const Bias& entries = sum.entries(index);
      plan_.biases.push_back(
          request_.owns_biases ? copy_shown_entries(entries, {}, plan_.rows, plan_.sets) : entries);
    }
  }

  void add_call_bias(const PlanData& base) {
    plan_.sets = base.sets;
    plan_.biases = base.biases;
    plan_.distances = base.distances;
    plan_.query_positions = base.query_positions;
    plan_.key_positions = base.key_positions;
    shown_.add(table_term(SharedRows(SharedRows(), &base.rows)));  // Which it doesn't own.
    scan_floats(request_.call_bias);
    FloatSum sum(std::move(floats_), planning_, algebra_);
    fill_rows(sum, [&](RowId row) { return base.biased[base.rows.index(row)] != 0; });
  }

 private:
  /// No sum brings a pair back from -inf, so what comes later need not read those pairs.
  void apply_infinities() {
    for (; applied_ < floats_.size(); ++applied_) {
      std::optional<RowTable> rows = above_minus_infinity(floats_[applied_], planning_);
      if (rows) shown_.add(table_term(std::move(*rows)));
    }
  }

  void scan_floats(const Tensor& array) {
    const bool narrows = is_worth_narrowing(array, shown_.axes().grid(plan_.shape));
    if (narrows) apply_infinities();
    floats_.push_back(
        scan_shown(array, narrows ? shown_.rows().get() : nullptr, Top::kOfShown, planning_));
  }

  /// `was_biased(row)` tells which rows have a bias besides the sum's.
  template <class WasBiased>
  void fill_rows(FloatSum& sum, const WasBiased& was_biased) {
    const TermPointer term = shown_.take_term();
    RowTable& rows = plan_.rows;
    rows.shape = (term->axes() | sum.axes()).grid(plan_.shape).shape;
    rows.starts.reserve(rows.rows() + 1);
    rows.spans.reserve(rows.rows());
    plan_.biased.reserve(rows.rows());

    std::vector<Span> spans;
    for (RowId row{}; rows.holds(row); rows.advance(row)) {
      algebra_.begin_row(row.query);
      term->evaluate(row, spans);
      algebra_.tighten(spans);
      plan_.biased.push_back(sum.apply(row, spans) || was_biased(row));
      for (const Span& span : spans) rows.spans.push_back(span);
      rows.end_row();
    }
  }

  const PlanRequest& request_;
  PlanData& plan_;
  Planning planning_;
  SpanAlgebra algebra_;
  Conjunction shown_;                 // All but the sum of the floats.
  std::vector<ScannedArray> floats_;  // The mask's, and then the call's bias.
  std::size_t applied_ = 0;           // The floats whose infinities `shown_` has.
};

}  // namespace

Plan make_plan(const MaskOrPlan& mask, const PlanRequest& request) {
  const auto* given = std::get_if<Plan>(&mask);
  if (given != nullptr && !(request.call_bias && has_pairs(request.shape))) return *given;

  const Interruptible interruptible(request.runtime);
  auto plan = std::make_shared<PlanData>();
  plan->shape = request.shape;
  plan->covers_call_bias = static_cast<bool>(request.call_bias);
  Planner planner(request, *plan);
  given != nullptr ? planner.add_call_bias(given->data()) : planner.plan_mask(std::get<Mask>(mask));
  return Plan(std::move(plan));
}

}  // namespace detail

Shape Plan::shape() const { return data_->shape; }

}  // namespace maskwise
