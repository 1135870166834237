// The keys at which an array or a predicate matters: those that the rest of the mask shows.
#pragma once

#include <vector>

#include "plan/plan_data.h"

namespace maskwise::detail {

/// Taking a key from a list costs about as much as so many keys that lie together.
inline constexpr Index kListedKeyCost = 8;

/// Whether the array is so large that it pays to find out first what a grid of rows shows.
inline bool is_worth_narrowing(const Tensor& array, const RowGrid& shown) {
  const Index entries = 1024 / size_of(array.dtype);  // As long to scan as a row is to evaluate.
  return array.shape[3] > 128 && shown.rows() > 0 && array.elements() / entries > shown.rows();
}

struct WantedRow {
  Range keys;       // Their hull.
  Index count = 0;  // No fewer than there are: only lists are counted one by one.

  bool is_scattered() const { return kListedKeyCost * count < keys.size(); }
};

/// For each row of `grid`, the keys of all the rows of `shown` that it is broadcast to.
class Wanted {
 public:
  Wanted(const RowTable& shown, const RowGrid& grid, const KeySets& sets);

  const WantedRow& operator[](RowId row) const { return rows_[grid_.index(row)]; }
  /// The counts of all the grid's rows.
  double count() const { return count_; }
  /// Replaces `keys` by the row's, sorted and distinct.
  void list(RowId row, std::vector<Key>& keys) const;

 private:
  const RowTable& shown_;
  const KeySets& sets_;
  RowGrid grid_;     // The axes that both grids have.
  RowGrid repeats_;  // The axes that only `shown` has.
  std::vector<WantedRow> rows_;
  double count_ = 0;
};

}  // namespace maskwise::detail
