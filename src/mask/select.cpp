// Reads each row's list of keys.
#include "mask/select.h"

#include <algorithm>
#include <utility>

#include "mask/arguments.h"
#include "mask/span_algebra.h"

namespace maskwise::detail {

RowTable scan_selection(const Select& select, const Planning& planning) {
  const Tensor indices = indices_of(select, planning.shape);
  const RowGrid grid = grid_of(indices);
  const Index key_count = planning.shape.keys;
  const auto for_each_key = [&](RowId id, const auto& use) {
    const Row row = indices.row(id.batch, id.head, id.query);
    with_integer_type(row.dtype, [&]<class Stored>(Stored) {
      for (Index column = 0; column < row.size; ++column) {
        const Stored key = row.at<Stored>(column);
        const bool is_past = std::cmp_greater_equal(key, key_count);
        if (is_past && !planning.runtime.clamps_indices)
          check_index_entries(select, indices, key_count);
        if (std::cmp_less(key, 0) || key_count == 0) continue;
        use(is_past ? static_cast<Key>(key_count - 1) : static_cast<Key>(key));
      }
    });
  };

  // Setting bits beats sorting until there are many words for each index.
  const Index words = divide_up(key_count, kWordBits);
  const bool uses_bits = words <= 8 * indices.shape[3];
  const auto fill = [&](Range rows, RowTable& table, KeySets& sets) {
    std::vector<Word> bits;
    std::vector<Key> keys;
    for (Index index = rows.begin; index < rows.end; ++index) {
      if (uses_bits) {
        bits.assign(words, 0);
        for_each_key(grid.id(index), [&](Key key) { bits[key >> 5] |= Word{1} << (key & 31); });
        append_bits(bits, 0, sets, table.spans);
      } else {
        keys.clear();
        for_each_key(grid.id(index), [&](Key key) { keys.push_back(key); });
        std::ranges::sort(keys);
        keys.erase(std::ranges::unique(keys).begin(), keys.end());
        append_list(keys, sets, table.spans);
      }
      table.end_row();
    }
  };
  return build_rows(grid, 40 + (5 * static_cast<double>(indices.shape[3])), planning, fill);
}

}  // namespace maskwise::detail
