// Gets a formula from a mask or a plan, joins the call's bias to it, and summarises its rows.
#include "mask/gpu/planner.h"

#include "base/error.h"
#include "mask/gpu/compiler.h"
#include "mask/inventory.h"
#include "plan/gpu/transfer.h"

namespace maskwise::detail::gpu {
namespace {

/// Whether a formula can hold the mask, with room for a call's bias.
bool fits_formula(const Inventory& parts) {
  return !parts.has_opaque && parts.leaves <= kMostTables && parts.divisions <= kMostDivisions &&
         parts.float_arrays < kMostFloatArrays;
}

Plan plan_on_host(const Mask& mask, const Inventory& parts, const PlanRequest& request) {
  if (parts.gpu) {
    fail("attention: a mask with a predicate or a sparse array, or with more than ", kMostTables,
         " parts, ", kMostDivisions, " of padding, documents and ragged, or ", kMostFloatArrays - 1,
         " float arrays, is planned on the CPU, but this one has an array on ",
         device_text(*parts.gpu), ". Move its arrays to the CPU.");
  }
  return detail::make_plan(mask, {request.shape, {}, false, request.runtime, request.scanner});
}

/// Plans on the host what no formula can hold. The float arrays stay out of that if they can, to be
/// judged with the call's bias.
Compiled compile_with_host(const Mask& mask, const Inventory& parts, const PlanRequest& request,
                           Stream& stream, PlanView& view) {
  const auto [floats, rest] = split_floats(mask);
  Mask on_host = rest;
  Mask on_gpu;
  for (const Mask& array : floats) {
    Mask& side =
        is_one_of<Dense>(array) && parts.float_arrays < kMostFloatArrays ? on_gpu : on_host;
    side = side & array;
  }
  const Plan planned = plan_on_host(on_host, parts, request);
  upload(planned.data(), stream, view);
  Compiled compiled = compile(on_gpu, request, stream, view);
  compiled.may_be_scattered = request.shape.queries > 1;
  return compiled;
}

/// Gives the summaries their memory, and the rules theirs.
void lay_out(const Shape& shape, Compiled& compiled, Stream& stream, PlanView& plan) {
  Axes axes = compiled.axes | axes_of(plan.grid);
  Index float_bytes = 0;
  for (const Table& table : plan.formula.tables) axes = axes | axes_of(table.grid);
  for (const Tensor& array : plan.formula.floats) {
    axes = axes | axes_of(grid_of(array));
    float_bytes += array.elements() * size_of(array.dtype);
  }
  plan.grid = axes.grid(shape);
  const Index rows = plan.grid.rows();
  while (plan.cell_count() > kMostCells) ++plan.cell_shift;
  plan.rows = stream.take<RowSummary>(rows);
  plan.blocks = stream.take<BlockSummary>(plan.block_grid().rows());
  plan.cells = stream.take<Cells>(plan.block_grid().rows() * plan.cell_words());
  const Index words = rows * plan.words();
  plan.bits = words * Index{sizeof(Word)} <= float_bytes ? stream.take<Word>(words) : nullptr;

  Table* table = plan.formula.tables.items;
  for (Rule& rule : std::span(compiled.structure.rules.items, compiled.structure.rules.count)) {
    if (rule.kind == Rule::Kind::kAnchor) {
      plan.anchor_grid = plan.grid;
      plan.anchors = stream.take<Index>(rows);
      continue;
    }
    while (table->stretches != nullptr) ++table;
    rule.stretches = stream.take<Stretch>(rows);
    *table = {plan.grid, nullptr, rule.stretches};
  }
}

}  // namespace

Plan make_plan(const MaskOrPlan& mask, const PlanRequest& request) {
  const Shape& shape = request.shape;
  const auto* given = std::get_if<Plan>(&mask);
  const GpuPlan* base = given != nullptr ? given->data().gpu.get() : nullptr;
  if (base != nullptr && !(request.call_bias && has_pairs(shape))) return *given;

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only calls on a GPU come here.
  Stream stream(*request.runtime.gpu);
  GpuPlan plan = base != nullptr ? *base : GpuPlan{stream.device(), {}, false, {}};
  stream.use(plan.memory);
  PlanView& view = plan.view;
  view.queries = static_cast<Key>(shape.queries);
  view.keys = static_cast<Key>(shape.keys);
  Compiled compiled;
  if (has_pairs(shape) && given == nullptr) {
    const Mask& whole = std::get<Mask>(mask);
    const Inventory parts = inventory_of(whole);
    compiled = fits_formula(parts) ? compile(whole, request, stream, view)
                                   : compile_with_host(whole, parts, request, stream, view);
    plan.may_be_scattered = compiled.may_be_scattered;
  } else if (has_pairs(shape) && base == nullptr) {
    upload(given->data(), stream, view);
    plan.may_be_scattered = shape.queries > 1;
  }
  if (request.call_bias && has_pairs(shape)) {
    // It comes first, where each pass puts its own.
    auto& floats = view.formula.floats;
    if (given != nullptr && given->data().covers_call_bias && base != nullptr) {
      floats.items[0] = request.call_bias;
    } else {
      if (base != nullptr) view.formula.judged = {floats.count, view.grid, view.rows};
      floats.add(request.call_bias);
      std::rotate(floats.items, floats.items + floats.count - 1, floats.items + floats.count);
    }
    plan.may_be_scattered = plan.may_be_scattered || request.call_bias.shape[2] > 1;
  }
  if (view.formula.tables.count + view.formula.floats.count + compiled.structure.rules.count > 0) {
    lay_out(shape, compiled, stream, view);
    summarise(stream, compiled.structure, view);
  } else {
    view.grid = compiled.axes.grid(shape);
  }
  plan.memory = stream.release();

  auto data = std::make_shared<PlanData>();
  data->shape = shape;
  data->covers_call_bias = request.call_bias && has_pairs(shape);
  // The checks ask whether it takes a table.
  if (takes_table(mask)) data->distances = {.is_table = true};
  data->gpu = std::make_shared<const GpuPlan>(std::move(plan));
  return Plan(std::move(data));
}

}  // namespace maskwise::detail::gpu
