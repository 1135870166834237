// Writes rows of a plan out as bits.
#include "plan/gpu/reading.h"
#include "plan/gpu/transfer.h"

namespace maskwise::detail::gpu {
namespace {

struct WriteWords {
  static constexpr int kThreads = 128;

  struct Arguments {
    PlanView plan;
    Range rows;
    Word* words;
  };

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const Index job = job_of_warp<WriteWords>();
    if (job >= a.rows.size()) return;
    const RowId row = a.plan.grid.id(a.rows.begin + job);
    const RowSummary summary = summary_of(a.plan, row);
    for (Key word = lane_index(); word < a.plan.words(); word += kLanes) {
      a.words[(job * a.plan.words()) + word] = visible_word(a.plan, row, summary, word * 32);
    }
  }
};

}  // namespace

void write_words(const Stream& stream, const PlanView& plan, Range rows, Word* words) {
  launch_warps<WriteWords>(stream, rows.size(), 0, {plan, rows, words});
}

}  // namespace maskwise::detail::gpu
