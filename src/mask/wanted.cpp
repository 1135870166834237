// Joins the rows of a table along the axes that an array is broadcast along.
#include "mask/wanted.h"

#include <algorithm>

#include "base/parallel.h"

namespace maskwise::detail {

Wanted::Wanted(const RowTable& shown, const RowGrid& grid, const KeySets& sets)
    : shown_(shown), sets_(sets) {
  for (int axis = 0; axis < 3; ++axis) {
    (grid.shape[axis] == 1 ? repeats_ : grid_).shape[axis] = shown.shape[axis];
  }
  rows_.resize(grid_.rows());
  Ticker ticker;
  for (RowId id{}; shown.holds(id); shown.advance(id)) {
    WantedRow& row = rows_[grid_.index(id)];
    for (const Span& span : shown[shown.index(id)]) {
      row.keys = hull(row.keys, span.keys());
      row.count += span.set > 0 && sets.is_list(span.set) ? sets.count(span) : span.keys().size();
      ticker.tick();
    }
  }
  for (WantedRow& row : rows_) {
    row.count = std::min(row.count, row.keys.size());
    count_ += static_cast<double>(row.count);
  }
  count_ *= static_cast<double>(grid.rows()) / static_cast<double>(grid_.rows());
}

void Wanted::list(RowId row, std::vector<Key>& keys) const {
  keys.clear();
  const Index first =
      shown_.index({grid_.shape[0] == 1 ? 0 : row.batch, grid_.shape[1] == 1 ? 0 : row.head,
                    grid_.shape[2] == 1 ? 0 : row.query});
  for (RowId repeat{}; repeats_.holds(repeat); repeats_.advance(repeat)) {
    for (const Span& span : shown_[first + shown_.index(repeat)]) sets_.list(span, keys);
  }
  if (repeats_.rows() == 1) return;
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
}

}  // namespace maskwise::detail
