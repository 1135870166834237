// Reports the schedule that a call would run.
#include "base/error.h"
#include "cpu/backend.h"
#include "cpu/pass.h"

namespace maskwise::detail::cpu {
namespace {

constexpr Index kMostCells = 384;
constexpr Index kMostPictures = 4;

Costs costs_on(const Runtime& runtime, const Problem& problem) {
  return costs_of(problem, kernels_for(runtime.instruction_set).passes(problem.q.dtype));
}

Treatment treatment_of(RunKind kind) {
  if (kind == RunKind::kRows) return Treatment::kSparse;
  return kind == RunKind::kFull ? Treatment::kFull : Treatment::kPartial;
}

/// Empty for a row that is in no strip.
std::span<const Run> runs_of_row(const Slice& slice, Index row) {
  const auto strip = std::ranges::partition_point(
      slice.strips, [&](const Strip& each) { return each.rows.end <= row; });
  if (strip == slice.strips.end() || !strip->rows.contains(row)) return {};
  return slice.runs_of(*strip);
}

Picture draw_head(const Problem& problem, const Schedule& schedule, Index batch, Index head) {
  const PlanData& plan = *problem.plan;
  const Index rows = std::min(problem.shape.queries, kMostCells);
  const Index columns = std::min(problem.shape.keys, kMostCells);
  Picture picture{batch, head, rows, columns, {}, {}};
  for (Index row = 0; row < rows; ++row) {
    const RowId id{batch, head, ((2 * row) + 1) * problem.shape.queries / (2 * rows)};
    std::span<const Run> runs =
        runs_of_row(schedule.slice(batch, head / problem.group()), RowOrder(problem).row(id));
    for (Index column = 0; column < columns; ++column) {
      const Range keys{column * problem.shape.keys / columns,
                       (column + 1) * problem.shape.keys / columns};
      Index visible = 0;
      for (const Span& span : plan.rows[plan.rows.index(id)]) {
        const Range both = overlap(span.keys(), keys);
        if (!both.empty()) visible += plan.sets.count(make_span(both, span.set));
      }
      while (!runs.empty() && runs.front().end <= keys.begin) runs = runs.subspan(1);
      const bool is_worked_on = !runs.empty() && runs.front().begin < keys.end;
      picture.treatment.push_back(is_worked_on ? treatment_of(runs.front().kind)
                                               : Treatment::kSkipped);
      picture.visible.push_back(static_cast<std::uint8_t>(divide_up(255 * visible, keys.size())));
    }
  }
  return picture;
}

}  // namespace

std::vector<Picture> draw(const Problem& problem, const Runtime& runtime) {
  if (!has_pairs(problem.shape)) return {};
  const Schedule schedule(problem, costs_on(runtime, problem), runtime);
  const auto [batches, heads, queries] = problem.plan->rows.shape;
  const Index shown_heads = std::min(heads, batches > 1 ? 2 : kMostPictures);
  std::vector<Picture> pictures;
  for (Index index = 0; index < std::min(batches * shown_heads, kMostPictures); ++index) {
    pictures.push_back(draw_head(problem, schedule, index / shown_heads, index % shown_heads));
  }
  return pictures;
}

Workload survey(const Problem& problem, const Runtime& runtime) {
  const Costs costs = costs_on(runtime, problem);
  const Schedule schedule(problem, costs, runtime);
  double visible = 0;
  double tiled = 0;
  double listed = 0;
  for (const Slice& slice : schedule.slices()) {
    for (const Strip& strip : slice.strips) {
      visible += static_cast<double>(strip.visible_pairs);
      tiled += static_cast<double>(strip.tile_pairs);
      listed += static_cast<double>(strip.row_pairs);
    }
  }
  const double pairs =
      std::max(1.0, static_cast<double>(std::ssize(schedule.slices()) * RowOrder(problem).rows()) *
                        static_cast<double>(problem.shape.keys));
  std::string path = tiled > 0 || listed == 0 ? "tiled" : "";
  if (listed > 0) path += tiled > 0 ? "+sparse" : "sparse";
  return {text("cpu ", name(runtime.instruction_set), " ", path), visible / pairs, tiled / pairs,
          listed / pairs, costs.tile_pair / costs.scattered_pair};
}

}  // namespace maskwise::detail::cpu
