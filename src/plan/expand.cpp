// Marks each row's spans, and turns the bits into bytes.
#include "plan/expand.h"

#include <algorithm>

#include "base/parallel.h"

namespace maskwise::detail {

DenseMask expand(const PlanData& plan) {
  if (!has_pairs(plan.shape)) return {plan.shape, {}};
  const Index keys = plan.shape.keys;
  const RowGrid grid{{plan.rows.shape[0], plan.rows.shape[1], plan.shape.queries}};
  DenseMask dense{{grid.shape[0], grid.shape[1], grid.shape[2], keys}, {}};
  dense.visible.reserve(grid.rows() * keys);
  std::vector<Word> bits;
  Ticker ticker;
  for (RowId row{}; grid.holds(row); grid.advance(row), ticker.tick(keys)) {
    std::uint8_t* entries = &*dense.visible.insert(dense.visible.end(), keys, 0);
    for (const Span& span : plan.rows[plan.rows.index(row)]) {
      bits.assign(divide_up(span.keys().size(), kWordBits), 0);
      plan.sets.mark(span, span.keys(), bits.data());
      for (Index key = span.begin; key < span.end; ++key) {
        entries[key] = is_set(bits, key - span.begin) ? 1 : 0;
      }
    }
  }
  return dense;
}

}  // namespace maskwise::detail
