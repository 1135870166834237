// Reports what the kernels would do, from a plan's summaries.
#include "base/error.h"
#include "cuda/backend.h"
#include "cuda/choice.h"
#include "plan/gpu/summaries.h"
#include "plan/gpu/transfer.h"

namespace maskwise::detail::gpu {
namespace {

/// The host's copy of a plan's blocks and cells.
class Summaries {
 public:
  Summaries(const PlanView& plan, float sparse_below)
      : plan_(plan),
        sparse_below_(sparse_below),
        blocks_(download(plan.blocks, plan.block_grid().rows())),
        cells_(download(plan.cells, plan.block_grid().rows() * plan.cell_words())) {
    if (plan.blocks == nullptr) return;
    plan_.blocks = blocks_.data();
    plan_.cells = cells_.data();
  }
  Summaries(const Summaries&) = delete;
  Summaries& operator=(const Summaries&) = delete;

  bool is_sparse(RowId row) const { return block_at(plan_, row).density < sparse_below_; }

  Treatment treatment(RowId row, Index key) const {
    const auto cell = static_cast<int>(key >> plan_.cell_shift);
    const Cells cells = cells_at(plan_, row, cell / 32);
    if (!is_set({&cells.seen, 1}, cell % 32)) return Treatment::kSkipped;
    if (is_sparse(row)) return Treatment::kSparse;
    return is_set({&cells.full, 1}, cell % 32) ? Treatment::kFull : Treatment::kPartial;
  }

  /// The keys of the cells that the row's block doesn't skip.
  Index keys_in_cells(RowId row) const {
    const Index width = Index{1} << plan_.cell_shift;
    Index keys = 0;
    for (Index key = 0; key < plan_.keys; key += width) {
      if (treatment(row, key) != Treatment::kSkipped) keys += std::min(width, plan_.keys - key);
    }
    return keys;
  }

 private:
  PlanView plan_;
  float sparse_below_;
  std::vector<BlockSummary> blocks_;
  std::vector<Cells> cells_;
};

}  // namespace

std::string kernel_family(const Problem& problem, const Gpu& gpu) {
  const char* on_tensor_cores = problem.q.dtype == DType::kFloat32 ? " tf32" : " tensor-core";
  const char* family = uses_tensor_cores(problem, gpu) ? on_tensor_cores : " plain";
  return text("cuda ", driver::architecture(gpu.device), family,
              splits(problem, gpu) > 1 ? " split" : "");
}

PlanData host_copy(const PlanData& plan) {
  // The stream that made the plan may be gone, and the default one doesn't wait for others.
  const Gpu gpu{.device = plan.gpu->device};
  Stream stream(gpu);
  driver::wait_for_device();
  return download(plan, stream);
}

Survey survey(const Problem& problem, const PlanData& shown, const Gpu& gpu) {
  const Stream stream(gpu);
  Workload workload{.break_even = sparse_below(problem, gpu)};
  const Summaries summaries(problem.plan->gpu->view, sparse_below(problem, gpu));
  const double pairs = std::max(
      1.0, static_cast<double>(shown.rows.rows()) * static_cast<double>(problem.shape.keys));
  Index tiled_keys = 0;
  for (Index index = 0; index < shown.rows.rows() && has_pairs(problem.shape); ++index) {
    const RowId row = shown.rows.id(index);
    if (row.query % kBlockRows == 0)
      tiled_keys = summaries.is_sparse(row) ? 0 : summaries.keys_in_cells(row);
    double visible = 0;
    for (const Span& span : shown.rows[index])
      visible += static_cast<double>(shown.sets.count(span));
    workload.visible += visible;
    workload.listed += summaries.is_sparse(row) ? visible : 0;
    workload.tiled += static_cast<double>(tiled_keys);
  }
  for (double* share : {&workload.visible, &workload.listed, &workload.tiled}) *share /= pairs;
  workload.kernel = text(kernel_family(problem, gpu), " ", workload.path());
  return {workload, draw(shown, [&](RowId row, Range keys) {
            return std::max(summaries.treatment(row, keys.begin),
                            summaries.treatment(row, keys.end - 1));
          })};
}

}  // namespace maskwise::detail::gpu
