// Finds the runs of one strip, and picks the cheaper kernel for each.
#pragma once

#include <span>
#include <vector>

#include "cpu/schedule.h"

namespace maskwise::detail::cpu {

class RunFinder {
 public:
  RunFinder(const PlanData& plan, const Costs& costs);

  /// Appends the runs to `runs`, and returns a strip with their place, pairs and cost filled in.
  /// `tiled_before` holds the keys of the strip before it, if the tile kernel has all of that.
  Strip find(std::span<const Spans> rows, Range tiled_before, std::vector<Run>& runs);

 private:
  struct Candidate {
    Range keys;
    RunKind kind;
    Index visible_pairs;
  };
  using Candidates = std::vector<Candidate>;

  void find_in_intervals(std::span<const Spans> rows, Range tiled_before);
  /// One row may stand for all of a strip whose rows are equal.
  void find_in_columns(std::span<const Spans> rows);
  /// Joins the columns into runs, giving the row kernel those with fewer than `least_pairs`.
  void join_columns(double least_pairs, Candidates& runs) const;
  void coarsen();
  void keep_cheaper();
  double cost(const Candidates& runs) const;

  const PlanData& plan_;
  Costs costs_;
  Index most_runs_;
  Spans uniform_row_;  // What `best_` is for, if that is `uniform_rows_` equal rows.
  Index uniform_rows_ = 0;
  Index rows_ = 0;
  std::vector<Tally> tallies_;  // All zero between strips.
  std::vector<Key> columns_;
  Candidates best_;
  Candidates other_;
};

}  // namespace maskwise::detail::cpu
