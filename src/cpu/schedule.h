// A plan as the CPU kernels walk it: strips of rows, each with the runs of keys to work on.
#pragma once

#include <maskwise/runtime.h>

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/costs.h"
#include "plan/problem.h"

namespace maskwise::detail::cpu {

/// The rows that share runs: one AVX-512 vector of floats, or the width of an AVX2 register tile.
inline constexpr Index kStripRows = 16;

enum class RunKind : std::uint8_t {
  kFull,     // For the tile kernel: every row of the strip sees every key.
  kPartial,  // For the tile kernel: some pairs are hidden.
  kRows,     // For the row kernel, which visits visible pairs only.
};

struct Run {
  Key begin;
  Key end;
  RunKind kind;

  Range keys() const { return {begin, end}; }
};

/// Neighbouring rows of a slice. The first and the last see a key.
struct Strip {
  Range rows;
  Range runs;  // In its slice's list.
  Range keys;  // The hull of its runs.
  Index visible_pairs;
  Index row_pairs;     // The visible pairs in kRows runs.
  Index tile_pairs;    // The pairs, visible or not, in the other runs.
  double nanoseconds;  // Forward.
  bool biased;
};

/// The rows of the query heads that share one key head in one batch row. Rows in no strip see
/// nothing.
struct Slice {
  std::vector<Strip> strips;
  std::vector<Run> runs;
  double nanoseconds = 0;

  std::span<const Run> runs_of(const Strip& strip) const {
    return {runs.data() + strip.runs.begin, runs.data() + strip.runs.end};
  }
};

/// Numbers the rows of a slice so that neighbours see much the same keys.
class RowOrder {
 public:
  explicit RowOrder(const Problem& problem)
      : group_(problem.group()),
        queries_(problem.shape.queries),
        heads_agree_(problem.plan->rows.shape[1] == 1) {}

  Index rows() const { return group_ * queries_; }

  RowId id(Index batch, Index key_head, Index row) const {
    if (group_ == 1) return {batch, key_head, row};
    if (heads_agree_) return {batch, (key_head * group_) + (row % group_), row / group_};
    return {batch, (key_head * group_) + (row / queries_), row % queries_};
  }

  /// The heads that have about the queries from `first` to `last` among the rows between the two.
  Range heads_between(RowId first, RowId last) const {
    if (!heads_agree_) return {first.head, first.head + 1};
    const Index lowest = last.head - (last.head % group_);
    return {lowest, lowest + group_};
  }

  Index row(RowId id) const {
    const Index member = id.head % group_;
    return heads_agree_ ? (id.query * group_) + member : (member * queries_) + id.query;
  }

 private:
  Index group_;
  Index queries_;
  bool heads_agree_;
};

/// Both passes use the same schedule, so both compute each score with the same roundings.
class Schedule {
 public:
  Schedule(const Problem& problem, const Costs& costs, const Runtime& runtime);

  const Slice& slice(Index batch, Index key_head) const {
    return slices_[((batches_ == 1 ? 0 : batch) * key_heads_) + (key_heads_ == 1 ? 0 : key_head)];
  }

  /// The distinct slices. Each stands for equally many of the call's.
  const std::vector<Slice>& slices() const { return slices_; }

  /// The whole forward pass on one thread.
  double nanoseconds() const { return nanoseconds_; }

 private:
  Index batches_;
  Index key_heads_;
  std::vector<Slice> slices_;
  double nanoseconds_ = 0;
};

}  // namespace maskwise::detail::cpu
