// Spells some rows of a host plan out, over the keys that any of them sees.
#include <maskwise/pairs.h>

#include <bit>
#include <cstdlib>
#include <limits>

#include "base/dropout.h"
#include "plan/float_entries.h"
#include "plan/plan_data.h"

namespace maskwise::detail {
namespace {

using Keys = std::span<const std::int64_t>;

template <class Use>
void for_each_row(const Rows& rows, const Use& use) {
  const RowGrid grid{rows.size};
  for (RowId row{}; grid.holds(row); grid.advance(row)) {
    use(RowId{rows.first[0] + row.batch, rows.first[1] + row.head, rows.first[2] + row.query});
  }
}

/// The plan's distances if slopes weigh them, else null.
const PlannedDistances* sloped_distances(const PlanData& plan) {
  return plan.distances && !plan.distances->is_table ? &*plan.distances : nullptr;
}

/// Calls `use(column, distance)` for each key.
template <class Use>
void for_each_distance(const PlanData& plan, RowId row, Keys keys, const Use& use) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): it throws for a plan without distances.
  const PlannedDistances& all = plan.distances.value();
  const Index anchor = all.anchors[all.grid.index(row)];
  const Index first_rank = all.grid.shape[0] == 1 ? 0 : row.batch * plan.shape.keys;
  for (Index column = 0; column < std::ssize(keys); ++column) {
    use(column, (all.ranks.empty() ? keys[column] : all.ranks[first_rank + keys[column]]) - anchor);
  }
}

Rows distinct_rows(const PlanData& plan, Rows rows) {
  std::vector<RowGrid> grids{RowGrid{plan.rows.shape}};
  for (const Bias& bias : plan.biases) {
    grids.push_back(bias.listed ? RowGrid{bias.listed->shape} : grid_of(bias.values));
  }
  if (const PlannedDistances* sloped = sloped_distances(plan)) {
    grids.insert(grids.end(), {sloped->grid, grid_of(sloped->slopes.values)});
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (std::ranges::all_of(grids, [&](const RowGrid& grid) { return grid.shape[axis] == 1; })) {
      rows.size[axis] = 1;
    }
  }
  return rows;
}

Index column_of(Keys keys, Index key) { return std::ranges::lower_bound(keys, key) - keys.begin(); }

template <class T>
void show(const KeySets& sets, Span span, Keys keys, std::vector<Word>& bits, T* addends) {
  const Range columns{column_of(keys, span.begin), column_of(keys, span.end)};
  if (span.set == kSolid) {
    std::fill(addends + columns.begin, addends + columns.end, T{0});
    return;
  }
  bits.assign(divide_up(span.keys().size(), kWordBits), 0);
  sets.mark(span, span.keys(), bits.data());
  constexpr T kEntries[] = {-std::numeric_limits<T>::infinity(), 0};
  for (Index column = columns.begin; column < columns.end; ++column) {
    addends[column] = kEntries[is_set(bits, keys[column] - span.begin) ? 1 : 0];
  }
}

template <class T>
void add_biases(const PlanData& plan, RowId row, Keys keys, T* addends) {
  const auto add = [&](Index column, T entry) {
    addends[column] = add_entry(addends[column], entry);
  };
  for (const Bias& bias : plan.biases) {
    if (bias.listed) {
      const Range entries = bias.listed->find(row, {keys.front(), keys.back() + 1});
      for (Index entry = entries.begin; entry < entries.end; ++entry) {
        const Index column = column_of(keys, bias.listed->keys[entry]);
        if (keys[column] != bias.listed->keys[entry]) continue;
        add(column, static_cast<T>(bias.listed->values[entry]));
      }
    } else {
      const Row values = bias.values.row(row.batch, row.head, row.query);
      for (Index column = 0; column < std::ssize(keys); ++column) {
        add(column, values.get<T>(keys[column]));
      }
    }
  }
  const PlannedDistances* sloped = sloped_distances(plan);
  if (sloped == nullptr) return;
  const T slope = sloped->slopes.values.row(row.batch, row.head, 0).get<T>(0);
  for_each_distance(plan, row, keys, [&](Index column, Index distance) {
    add(column, -slope * static_cast<T>(std::abs(distance)));
  });
}

}  // namespace

SeenKeys seen_keys(const Plan& plan, const Rows& rows) {
  const PlanData& data = plan.data();
  const Rows distinct = distinct_rows(data, rows);
  SeenKeys seen{.keys = {}, .distinct = distinct.size};
  const bool adds = !data.biases.empty() || sloped_distances(data) != nullptr;
  Range all;
  Range plain{0, data.shape.keys};
  for_each_row(distinct, [&](RowId row) {
    const Index index = data.rows.index(row);
    const Spans spans = data.rows[index];
    all = hull(all, hull(spans));
    seen.has_blind_rows |= spans.empty();
    const bool is_plain =
        !spans.empty() && spans[0].set == kSolid && !(adds && data.biased[index] != 0);
    plain = overlap(plain, is_plain ? spans[0].keys() : Range{});
  });
  if (all.empty()) return seen;
  if (!plain.empty() && plain.begin == all.begin) seen.plain = plain.size();

  std::vector<Word> bits(divide_up(all.size(), kWordBits));
  for_each_row(distinct, [&](RowId row) {
    for (const Span& span : data.rows[data.rows.index(row)]) data.sets.mark(span, all, bits.data());
  });
  for (Index word = 0; word < std::ssize(bits); ++word) {
    for (Word rest = bits[word]; rest != 0; rest &= rest - 1) {
      seen.keys.push_back(all.begin + (word * kWordBits) + std::countr_zero(rest));
    }
  }
  return seen;
}

template <class T>
void write_addends(const Plan& plan, const Rows& rows, Keys keys, T* addends) {
  const PlanData& data = plan.data();
  std::vector<Word> bits;
  for_each_row(rows, [&](RowId row) {
    const Index index = data.rows.index(row);
    std::fill_n(addends, keys.size(), -std::numeric_limits<T>::infinity());
    for (const Span& span : data.rows[index]) show(data.sets, span, keys, bits, addends);
    if (data.biased[index] != 0 && !keys.empty()) add_biases(data, row, keys, addends);
    addends += keys.size();
  });
}

template void write_addends(const Plan&, const Rows&, Keys, float*);
template void write_addends(const Plan&, const Rows&, Keys, double*);

bool takes_table(const Plan& plan) {
  const auto& distances = plan.data().distances;
  return distances && distances->is_table;
}

void write_distances(const Plan& plan, const Rows& rows, Keys keys, std::int64_t* distances) {
  for_each_row(rows, [&](RowId row) {
    for_each_distance(plan.data(), row, keys,
                      [=](Index column, Index distance) { distances[column] = distance; });
    distances += keys.size();
  });
}

void write_kept(double dropout, std::uint64_t seed, const Rows& rows, Keys keys, bool* kept) {
  const auto threshold = static_cast<std::int32_t>(dropout_threshold(dropout));
  std::vector<std::uint32_t> hashes;
  for (const Index key : keys) hashes.push_back(hash_key(static_cast<std::uint32_t>(key)));
  for_each_row(rows, [&](RowId row) {
    const RowHash hash = hash_row(seed, row.batch, row.head, row.query);
    for (const std::uint32_t key : hashes) {
      const auto draw = static_cast<std::int32_t>(hash_pair(hash.offset, hash.multiplier, key));
      *kept++ = draw > threshold;
    }
  });
}

}  // namespace maskwise::detail
