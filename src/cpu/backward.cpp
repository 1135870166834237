// Divides the backward pass into tasks and runs them. No two threads add to the same memory, and
// private sums are joined in a fixed order, so results don't depend on which thread ran what.
#include <cmath>
#include <limits>

#include "base/scratch.h"
#include "cpu/backend.h"
#include "cpu/bias_gradient.h"
#include "cpu/pass.h"

namespace maskwise::detail::cpu {
namespace {

/// Some keys whose gradients several tasks add to.
struct Join {
  Range tasks;
  Range keys;
  double nanoseconds;
};

class BackwardTasks {
 public:
  BackwardTasks(const Problem& problem, const Schedule& schedule, int threads)
      : problem_(problem),
        most_parts_(std::max(threads, 4)),
        longest_(threads > 1 ? schedule.nanoseconds() / (4 * threads)
                             : std::numeric_limits<double>::infinity()) {
    for (Index batch = 0; batch < problem.shape.batch; ++batch) {
      for (Index key_head = 0; key_head < problem.key_heads; ++key_head) {
        add_slice(batch, key_head, schedule.slice(batch, key_head));
      }
    }
  }

  std::vector<BackwardTask> tasks;
  std::vector<Join> joins;

 private:
  /// Cuts a slice where the strips before and after share no key, as between documents.
  void add_slice(Index batch, Index key_head, const Slice& slice) {
    constexpr Index kLeastStrips = 8;
    const Index count = std::ssize(slice.strips);
    first_key_after_.assign(count + 1, problem_.shape.keys);
    for (Index strip = count - 1; strip >= 0; --strip) {
      first_key_after_[strip] =
          std::min(first_key_after_[strip + 1], slice.strips[strip].keys.begin);
    }

    Range strips;
    Range owned;
    do {
      strips.begin = strips.end;
      Range keys;
      double nanoseconds = 0;
      while (strips.end < count && (keys.end > first_key_after_[strips.end] ||
                                    (strips.size() < kLeastStrips && nanoseconds <= longest_))) {
        keys = hull(keys, slice.strips[strips.end].keys);
        nanoseconds += slice.strips[strips.end++].nanoseconds;
      }
      owned = {owned.end, first_key_after_[strips.end]};
      add_group({make_section(problem_, batch, key_head, slice, strips),
                 keys,
                 owned,
                 nullptr,
                 nullptr,
                 {},
                 nanoseconds});
    } while (strips.end < count);
  }

  /// A group that would hold the other threads up is split by rows, into tasks with private sums.
  void add_group(const BackwardTask& whole) {
    constexpr Index kLeastStrips = 4;
    constexpr Index kKeysPerJoin = 512;
    const Section& all = whole.section;
    const Index wanted = whole.nanoseconds > 1.01 * longest_
                             ? static_cast<Index>(std::ceil(whole.nanoseconds / longest_))
                             : 1;
    const Index parts = std::min({wanted, most_parts_, all.strips.size() / kLeastStrips});
    if (parts < 2) {
      tasks.push_back(whole);
      return;
    }

    const Index first_task = std::ssize(tasks);
    double left = whole.nanoseconds;
    Range strips{all.strips.begin, all.strips.begin};
    for (Index parts_left = parts; strips.end < all.strips.end; --parts_left) {
      strips.begin = strips.end;
      double nanoseconds = 0;
      const double share = left / static_cast<double>(parts_left);
      while (strips.end < all.strips.end &&
             (strips.empty() || parts_left == 1 || nanoseconds < 0.99 * share)) {
        nanoseconds += all.slice->strips[strips.end++].nanoseconds;
      }
      left -= nanoseconds;
      const Section section = make_section(problem_, all.batch, all.key_head, *all.slice, strips);
      const Range keys = keys_of(section);
      const Index elements =
          backward_part_size(keys.size(), problem_.head_size(), problem_.value_size());
      parts_.emplace_back(elements * size_of(sum_type(problem_.q.dtype)));
      tasks.push_back({section, keys, {}, parts_.back().data(), nullptr, {}, nanoseconds});
    }
    for (Index key = whole.owned_keys.begin; key < whole.owned_keys.end; key += kKeysPerJoin) {
      joins.push_back({{first_task, std::ssize(tasks)},
                       overlap({key, key + kKeysPerJoin}, whole.owned_keys),
                       0});
    }
  }

  const Problem& problem_;
  Index most_parts_;
  double longest_;
  std::vector<Index> first_key_after_;  // The lowest key of each strip and all later ones.
  std::vector<Buffer> parts_;
};

void write_sinks_gradient(const Problem& problem, const std::vector<BackwardTask>& tasks,
                          const Row& gradient) {
  std::vector<double> sums(problem.shape.heads);
  for (const BackwardTask& task : tasks) {
    for (Index head = 0; head < problem.group(); ++head) {
      sums[(task.section.key_head * problem.group()) + head] += task.sinks_part[head];
    }
  }
  for (Index head = 0; head < gradient.size; ++head)
    fill_row(gradient.part({head, head + 1}), sums[head]);
}

}  // namespace

void backward(const Problem& problem, const BackwardTensors& tensors, const Runtime& runtime) {
  constexpr double kForwardPasses = 2.5;  // Five products to forward's two.
  const Passes& kernels = passes_for(problem, runtime.instruction_set);
  const Schedule schedule(problem, costs_of(problem, kernels), runtime);
  const Runtime sized = sized_for(runtime, kForwardPasses * schedule.nanoseconds());
  BackwardTasks work(problem, schedule, sized.threads);

  std::vector<double> sinks_parts(tensors.sinks_gradient ? work.tasks.size() * problem.group() : 0);
  for (std::size_t task = 0; task < work.tasks.size() && !sinks_parts.empty(); ++task) {
    work.tasks[task].sinks_part = &sinks_parts[task * problem.group()];
  }

  const auto run = [&](const BackwardTask& task) { kernels.backward(problem, tensors, task); };
  if (tensors.bias_gradient) {
    run_with_bias_gradient(problem, tensors.bias_gradient, work.tasks, sized, run);
  } else {
    run_heaviest_first(sized, work.tasks, run);
  }
  run_heaviest_first(sized, work.joins, [&](const Join& join) {
    kernels.join_backward(problem, tensors,
                          std::span(work.tasks).subspan(join.tasks.begin, join.tasks.size()),
                          join.keys);
  });
  if (tensors.sinks_gradient)
    write_sinks_gradient(problem, work.tasks, tensors.sinks_gradient.row(0, 0, 0));
}

}  // namespace maskwise::detail::cpu
