// Evaluates a mask for every row that can differ from the others.
#include "mask/planner.h"

#include "mask/float_layers.h"
#include "mask/sparse_array.h"
#include "mask/terms.h"

namespace maskwise {
namespace detail {
namespace {

/// Fills the plan's rows. `was_biased(row)` tells which rows have a bias besides the layers'.
template <class WasBiased>
void fill_rows(Term& term, FloatLayers& layers, SpanAlgebra& algebra, const WasBiased& was_biased,
               PlanData& plan) {
  RowTable& rows = plan.rows;
  rows.shape = (term.axes() | layers.axes()).grid(plan.shape).shape;
  rows.starts.reserve(rows.rows() + 1);
  rows.spans.reserve(rows.rows());
  plan.biased.reserve(rows.rows());

  std::vector<Span> spans;
  for (RowId row{}; rows.holds(row); rows.advance(row)) {
    term.evaluate(row, spans);
    algebra.tighten(spans);
    plan.biased.push_back(layers.apply(row, spans) || was_biased(row));
    for (const Span& span : spans) rows.spans.push_back(span);
    rows.end_row();
  }
}

/// A plan for a shape that has no pairs.
void fill_empty(PlanData& plan) {
  plan.rows.end_row();
  plan.biased.push_back(0);
}

ScannedArray scan_floats(const Tensor& array, const Planning& planning) {
  return scan_array(without_repeats(array, planning.runtime), {0, planning.shape.keys}, planning);
}

void plan_mask(const Mask& mask, const PlanRequest& request, PlanData& plan) {
  const Planning planning{plan.shape, request.runtime, request.scanner, plan.sets};
  const SplitMask split = split_floats(mask);
  std::vector<ScannedArray> floats;
  for (const Mask& array : split.floats) {
    const auto* dense = as<Dense>(array);
    floats.push_back(dense != nullptr
                         ? scan_floats(over_scores(dense->array, plan.shape, "mask"), planning)
                         : scan_sparse(*as<SparseArray>(array), planning));
  }
  SpanAlgebra algebra(plan.sets, plan.shape.keys);
  const std::unique_ptr<Term> term = bind_terms(conjuncts(split.rest), planning, algebra, plan);
  if (!has_pairs(plan.shape)) {
    fill_empty(plan);
    return;
  }

  const std::size_t float_masks = floats.size();
  if (request.call_bias) floats.push_back(scan_floats(request.call_bias, planning));
  FloatLayers layers(std::move(floats), planning, algebra);
  fill_rows(
      *term, layers, algebra, [all = !plan.biases.empty() || plan.alibi](RowId) { return all; },
      plan);
  for (std::size_t index = 0; index < float_masks; ++index) {
    if (!layers.is_added(index)) continue;
    const Bias& entries = layers.entries(index);
    plan.biases.push_back(request.owns_biases && entries.values ? copy_entries(entries.values)
                                                                : entries);
  }
}

void add_call_bias(const PlanData& base, const PlanRequest& request, PlanData& plan) {
  plan.sets = base.sets;
  plan.biases = base.biases;
  plan.alibi = base.alibi;
  plan.query_positions = base.query_positions;
  plan.key_positions = base.key_positions;
  const Planning planning{plan.shape, request.runtime, request.scanner, plan.sets};
  SpanAlgebra algebra(plan.sets, plan.shape.keys);
  FloatLayers layers({scan_floats(request.call_bias, planning)}, planning, algebra);
  fill_rows(
      *table_term(base.rows), layers, algebra,
      [&](RowId row) { return base.biased[base.rows.index(row)] != 0; }, plan);
}

}  // namespace

Plan make_plan(const MaskOrPlan& mask, const PlanRequest& request) {
  const auto* given = std::get_if<Plan>(&mask);
  if (given != nullptr && !(request.call_bias && has_pairs(request.shape))) return *given;

  auto plan = std::make_shared<PlanData>();
  plan->shape = request.shape;
  plan->covers_call_bias = static_cast<bool>(request.call_bias);
  if (given != nullptr) {
    add_call_bias(given->data(), request, *plan);
  } else {
    plan_mask(std::get<Mask>(mask), request, *plan);
  }
  return Plan(std::move(plan));
}

}  // namespace detail

Shape Plan::shape() const { return data_->shape; }

}  // namespace maskwise
