// Reports the schedule that a call would run.
#include "base/error.h"
#include "cpu/backend.h"
#include "cpu/pass.h"

namespace maskwise::detail::cpu {
namespace {

Costs costs_on(const Runtime& runtime, const Problem& problem) {
  return costs_of(problem, passes_for(problem, runtime.instruction_set));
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

}  // namespace

std::vector<Picture> draw(const Problem& problem, const Runtime& runtime) {
  const Schedule schedule(problem, costs_on(runtime, problem), runtime);
  return detail::draw(*problem.plan, [&](RowId id, Range keys) {
    const std::span<const Run> runs =
        runs_of_row(schedule.slice(id.batch, id.head / problem.group()), RowOrder(problem).row(id));
    const auto run =
        std::ranges::partition_point(runs, [&](const Run& each) { return each.end <= keys.begin; });
    return run != runs.end() && run->begin < keys.end ? treatment_of(run->kind)
                                                      : Treatment::kSkipped;
  });
}

Workload workload_of(const Problem& problem, const Runtime& runtime) {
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
  Workload workload{"", visible / pairs, tiled / pairs, listed / pairs,
                    costs.tile_pair / costs.scattered_pair};
  InstructionSet set = passes_for(problem, runtime.instruction_set).set;
  // The row kernel multiplies no pairs.
  if (tiled == 0) set = kernels_for(set).for_float.set;
  workload.kernel = text("cpu ", name(set), " ", workload.path());
  return workload;
}

}  // namespace maskwise::detail::cpu
