// Reports the schedule that a call would run.
#include "base/error.h"
#include "cpu/backend.h"
#include "cpu/pass.h"

namespace maskwise::detail::cpu {

Explanation explain(const Problem& problem, const Runtime& runtime) {
  const Passes& kernels = kernels_for(runtime.instruction_set).passes(problem.q.dtype);
  const Schedule schedule(problem, costs_of(problem, kernels), runtime);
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
  const char* path = listed == 0 ? "tiled" : (tiled == 0 ? "sparse" : "tiled+sparse");
  return {text("cpu ", name(runtime.instruction_set), " ", path), visible / pairs,
          (tiled + listed) / pairs};
}

}  // namespace maskwise::detail::cpu
