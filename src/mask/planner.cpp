// Evaluates a mask for every row that can differ from the others.
#include "mask/planner.h"

#include "base/error.h"
#include "mask/float_layers.h"
#include "mask/terms.h"

namespace maskwise {
namespace detail {
namespace {

/// Fills the plan's rows. `was_biased(row)` tells which rows have a bias besides the layers'.
template <class WasBiased>
void fill_rows(Term& term, FloatLayers& layers, SpanAlgebra& algebra, const WasBiased& was_biased,
               PlanData& plan) {
  const auto [by_batch, by_head, by_query] = (term.axes() | layers.axes()).varies;
  RowTable& rows = plan.rows;
  rows.shape = {by_batch ? plan.shape.batch : 1, by_head ? plan.shape.heads : 1,
                by_query ? plan.shape.queries : 1};
  rows.starts.reserve(rows.rows() + 1);
  rows.spans.reserve(rows.rows());
  plan.biased.reserve(rows.rows());

  std::vector<Span> spans;
  for (Index batch = 0; batch < rows.shape[0]; ++batch) {
    for (Index head = 0; head < rows.shape[1]; ++head) {
      for (Index query = 0; query < rows.shape[2]; ++query) {
        const RowId row{batch, head, query};
        term.evaluate(row, spans);
        algebra.tighten(spans);
        plan.biased.push_back(layers.apply(row, spans) || was_biased(row));
        for (const Span& span : spans) rows.spans.push_back(span);
        rows.end_row();
      }
    }
  }
}

/// A plan for a shape that has no pairs.
void fill_empty(PlanData& plan) {
  plan.rows.end_row();
  plan.biased.push_back(0);
}

bool has_pairs(const Shape& shape) {
  return shape.batch > 0 && shape.heads > 0 && shape.queries > 0 && shape.keys > 0;
}

void plan_mask(const Mask& mask, const PlanRequest& request, PlanData& plan) {
  std::vector<Mask> others;
  std::vector<Tensor> floats;
  for (const Mask& conjunct : conjuncts(mask)) {
    const auto* dense = as<Dense>(conjunct);
    if (dense != nullptr && is_float(dense->array.dtype)) {
      floats.push_back(over_scores(dense->array, plan.shape, "mask"));
    } else {
      others.push_back(conjunct);
    }
  }
  const std::size_t float_masks = floats.size();
  if (request.call_bias) floats.push_back(request.call_bias);

  const Planning planning{plan.shape, request.runtime, request.scanner, plan.sets};
  SpanAlgebra algebra(plan.sets, plan.shape.keys);
  const std::unique_ptr<Term> term = bind_terms(others, planning, algebra, plan.biases);
  if (!has_pairs(plan.shape)) {
    fill_empty(plan);
    return;
  }
  FloatLayers layers(floats, planning, algebra);
  fill_rows(*term, layers, algebra, [all = !plan.biases.empty()](RowId) { return all; }, plan);
  for (std::size_t index = 0; index < float_masks; ++index) {
    if (!layers.is_added(index)) continue;
    plan.biases.push_back(request.owns_biases ? copy_entries(floats[index])
                                              : Bias{floats[index], nullptr});
  }
}

void add_call_bias(const PlanData& base, const PlanRequest& request, PlanData& plan) {
  plan.sets = base.sets;
  plan.biases = base.biases;
  const Planning planning{plan.shape, request.runtime, request.scanner, plan.sets};
  SpanAlgebra algebra(plan.sets, plan.shape.keys);
  FloatLayers layers({request.call_bias}, planning, algebra);
  fill_rows(
      *table_term(base.rows), layers, algebra,
      [&](RowId row) { return base.biased[base.rows.index(row)] != 0; }, plan);
}

}  // namespace

Plan make_plan(const MaskOrPlan& mask, const PlanRequest& request) {
  const auto* given = std::get_if<Plan>(&mask);
  if (given != nullptr && given->shape() != request.shape) {
    fail("attention: the plan was built for (batch, heads, queries, keys) = ",
         shape_text(given->shape()), ", but this call has ", shape_text(request.shape),
         ". Build a plan for these inputs, or pass the mask itself.");
  }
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
