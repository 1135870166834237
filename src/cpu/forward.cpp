// Divides the forward pass into tasks and runs them.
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

/// Where to cut the work, as times from its start. Each round gives every thread an equal share of
/// half of what is left, so that the short last tasks even out what the estimates missed.
std::vector<double> find_cuts(double nanoseconds, int threads) {
  constexpr double kShortestTask = 150e3;
  std::vector<double> cuts{0};
  for (double share = nanoseconds / threads; threads > 1 && share > 0;) {
    const double size = share < 2 * kShortestTask ? share : share / 2;
    for (int thread = 0; thread < threads; ++thread) cuts.push_back(cuts.back() + size);
    share -= size;
  }
  cuts.push_back(std::numeric_limits<double>::infinity());
  return cuts;
}

/// Tasks are long stretches of neighbouring strips, which find their keys in the cache.
class ForwardTasks {
 public:
  ForwardTasks(const Problem& problem, const Passes& kernels, const Schedule& schedule, int threads)
      : problem_(problem),
        panel_strips_(kernels.panel_strips),
        cuts_(find_cuts(schedule.nanoseconds(), threads)) {
    for (Index batch = 0; batch < problem.shape.batch; ++batch) {
      for (Index key_head = 0; key_head < problem.key_heads; ++key_head) {
        add_slice(batch, key_head, schedule.slice(batch, key_head));
      }
    }
  }

  std::vector<ForwardTask> tasks;
  std::vector<Join> joins;

 private:
  static constexpr Index kLeastKeys = 128;  // For each part of a split block.

  void add_slice(Index batch, Index key_head, const Slice& slice) {
    const auto task_of = [&](Range strips, double nanoseconds) {
      const Section section = make_section(problem_, batch, key_head, slice, strips);
      return ForwardTask{section, keys_of(section), nullptr, nanoseconds};
    };
    const Index count = std::ssize(slice.strips);
    Range open;
    double opened_at = done_;
    while (open.end < count) {
      // Strips with many keys stay together in panels, and are cut along the keys if need be.
      const bool is_long = slice.strips[open.end].keys.size() >= 4 * kLeastKeys;
      const Range unit{open.end, std::min(count, open.end + (is_long ? panel_strips_ : 1))};
      double nanoseconds = 0;
      for (Index strip = unit.begin; strip < unit.end; ++strip) {
        nanoseconds += slice.strips[strip].nanoseconds;
      }
      const std::vector<KeyCut> key_cuts = find_key_cuts(slice, unit, nanoseconds);
      const bool is_cut_before = pass_cuts(done_ + (nanoseconds / 2)) || !key_cuts.empty();
      if (is_cut_before && !open.empty()) {
        tasks.push_back(task_of(open, done_ - opened_at));
        open.begin = open.end;
        opened_at = done_;
      }
      open.end = unit.end;
      done_ += nanoseconds;
      if (key_cuts.empty()) continue;
      add_parts(task_of(unit, nanoseconds), key_cuts);
      open.begin = open.end;
      opened_at = done_;
    }
    if (!open.empty() || count == 0) tasks.push_back(task_of(open, done_ - opened_at));
  }

  /// Returns whether there was a cut left before `time`.
  bool pass_cuts(double time) {
    const std::size_t before = next_cut_;
    while (cuts_[next_cut_] < time) ++next_cut_;
    return next_cut_ > before;
  }

  struct KeyCut {
    Index key;
    double share;  // Of the block's work, before the key.
  };

  /// Strips that would hold the other threads up, as in decoding, are cut along their keys.
  std::vector<KeyCut> find_key_cuts(const Slice& slice, Range strips, double nanoseconds) const {
    std::vector<KeyCut> found;
    if (cuts_[next_cut_] >= done_ + nanoseconds) return found;
    const std::span<const Run> runs = slice.runs_of(slice.strips[strips.end - 1]);
    Index keys = 0;
    for (const Run& run : runs) keys += run.keys().size();
    Index before = 0;
    for (std::size_t cut = next_cut_; cuts_[cut] < done_ + nanoseconds; ++cut) {
      const double share = (cuts_[cut] - done_) / nanoseconds;
      const auto position = static_cast<Index>(share * static_cast<double>(keys));
      const bool matters = 3 * nanoseconds > cuts_[cut] - cuts_[cut - 1];
      if (!matters || std::min(position - before, keys - position) < kLeastKeys) continue;
      found.push_back({key_at(runs, position), share});
      before = position;
    }
    return found;
  }

  void add_parts(const ForwardTask& whole, std::vector<KeyCut> cuts) {
    cuts.push_back({whole.keys.end, 1});
    const Index parts = std::ssize(cuts);
    const Index bytes = forward_part_size(whole.section.strips.size(), problem_.value_size()) *
                        size_of(sum_type(problem_.q.dtype));
    const Join& join = joins.emplace_back(
        Join{{std::ssize(tasks), std::ssize(tasks) + parts}, Buffer(parts * bytes), 0});
    KeyCut previous{whole.keys.begin, 0};
    for (std::byte* part = join.parts.data(); const KeyCut& cut : cuts) {
      tasks.push_back({whole.section,
                       {previous.key, cut.key},
                       part,
                       whole.nanoseconds * (cut.share - previous.share)});
      part += bytes;
      previous = cut;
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
  std::vector<double> cuts_;
  std::size_t next_cut_ = 1;
  double done_ = 0;
};

}  // namespace

Buffer widen_table(Problem& problem) {
  if (!problem.table) return {};
  const Tensor given = problem.table;
  const DType dtype = sum_type(problem.q.dtype);
  Buffer copy((given.elements() + kRowPadding) * size_of(dtype));
  std::fill_n(copy.data(), copy.size(), std::byte{});
  problem.table = row_major(copy.data(), dtype, given.shape);
  for (RowId id{}; grid_of(given).holds(id); grid_of(given).advance(id)) {
    const Row from = given.row(id.batch, id.head, 0);
    const Row to = problem.table.row(id.batch, id.head, 0);
    for (Index entry = 0; entry < from.size; ++entry) to.set(entry, from.get<double>(entry));
  }
  return copy;
}

void forward(const Problem& problem, const ForwardTensors& tensors, const Runtime& runtime) {
  const Passes& kernels = passes_for(problem, runtime.instruction_set);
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
