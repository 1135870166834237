// Divides the forward pass into tasks and runs them.
#include <cmath>
#include <limits>

#include "base/scratch.h"
#include "cpu/backend.h"
#include "cpu/pass.h"

namespace maskwise::detail::cpu {
namespace {

/// A block that was split along its keys.
struct Join {
  Range tasks;
  Buffer parts;
  double nanoseconds;
};

class ForwardTasks {
 public:
  ForwardTasks(const Problem& problem, const Passes& kernels, const Schedule& schedule, int threads)
      : problem_(problem),
        panel_strips_(std::max<Index>(kernels.panel_strips, 2)),
        most_strips_(block_strips(problem.head_size() + problem.value_size())),
        share_(threads > 1 ? schedule.nanoseconds() / threads
                           : std::numeric_limits<double>::infinity()) {
    for (Index batch = 0; batch < problem.shape.batch; ++batch) {
      for (Index key_head = 0; key_head < problem.key_heads; ++key_head) {
        add_slice(batch, key_head, schedule.slice(batch, key_head));
      }
    }
  }

  std::vector<ForwardTask> tasks;
  std::vector<Join> joins;

 private:
  static constexpr double kTasksPerThread = 8;

  void add_slice(Index batch, Index key_head, const Slice& slice) {
    const Index count = std::ssize(slice.strips);
    Range strips;
    do {
      double nanoseconds = 0;
      strips.begin = strips.end;
      while (strips.end < count && strips.size() < most_strips_ &&
             (nanoseconds <= share_ / kTasksPerThread || strips.size() % panel_strips_ != 0)) {
        nanoseconds += slice.strips[strips.end++].nanoseconds;
      }
      add_block({make_section(problem_, batch, key_head, slice, strips), keys_of(slice, strips),
                 nullptr, nanoseconds});
    } while (strips.end < count);
  }

  /// A block that would hold the other threads up, as in decoding, is split along its keys.
  void add_block(ForwardTask task) {
    constexpr Index kLeastKeys = 128;
    if (task.nanoseconds <= share_ / 3) {
      tasks.push_back(task);
      return;
    }
    const Slice& slice = *task.section.slice;
    const std::span<const Run> runs = slice.runs_of(slice.strips[task.section.strips.end - 1]);
    Index keys = 0;
    for (const Run& run : runs) keys += run.keys().size();
    const Index parts =
        std::min(keys / kLeastKeys, static_cast<Index>(std::ceil(4 * task.nanoseconds / share_)));
    if (parts < 2) {
      tasks.push_back(task);
      return;
    }

    const Index bytes = forward_part_size(task.section.strips.size(), problem_.value_size()) *
                        size_of(sum_type(problem_.q.dtype));
    const Join& join = joins.emplace_back(
        Join{{std::ssize(tasks), std::ssize(tasks) + parts}, Buffer(parts * bytes), 0});
    const Index last_key = task.keys.end;
    task.nanoseconds /= static_cast<double>(parts);
    for (Index part = 0; part < parts; ++part) {
      task.keys.end = part + 1 == parts ? last_key : key_at(runs, keys * (part + 1) / parts);
      task.part = join.parts.data() + (part * bytes);
      tasks.push_back(task);
      task.keys.begin = task.keys.end;
    }
  }

  /// The key that has `position` keys of these runs before it.
  static Index key_at(std::span<const Run> runs, Index position) {
    for (; position >= runs.front().keys().size(); runs = runs.subspan(1))
      position -= runs.front().keys().size();
    return runs.front().begin + position;
  }

  const Problem& problem_;
  Index panel_strips_;
  Index most_strips_;
  double share_;  // Of the time, for each thread.
};

}  // namespace

void forward(const Problem& problem, const ForwardTensors& tensors, const Runtime& runtime) {
  const Passes& kernels = kernels_for(runtime.instruction_set).passes(problem.q.dtype);
  const Schedule schedule(problem, costs_of(problem, kernels), runtime);
  const Runtime sized = sized_for(runtime, schedule.nanoseconds());
  const ForwardTasks work(problem, kernels, schedule, sized.threads);
  run_heaviest_first(sized, work.tasks,
                     [&](const ForwardTask& task) { kernels.forward(problem, tensors, task); });
  run_heaviest_first(sized, work.joins, [&](const Join& join) {
    kernels.join_forward(problem, tensors,
                         std::span(work.tasks).subspan(join.tasks.begin, join.tasks.size()));
  });
}

}  // namespace maskwise::detail::cpu
