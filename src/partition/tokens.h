// Checks plans and lists of tokens, and finds a plan's keys in them.
#pragma once

#include <maskwise/partition.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "base/error.h"
#include "plan/plan_data.h"

namespace maskwise::detail {

inline const PlanData& on_host(const Plan& plan) {
  if (plan.data().gpu) {
    fail("ContextParallel: mask is a Plan that was made on a GPU; expected one on the host. ",
         "Pass the Mask itself.");
  }
  return plan.data();
}

inline void check_tokens(Tokens tokens, Index count, const char* argument) {
  if (tokens.empty()) return;
  if (tokens.front() < 0 || tokens.back() >= count ||
      std::ranges::adjacent_find(tokens, std::greater_equal{}) != tokens.end()) {
    fail("partition: ", argument, " must rise strictly, from 0 or more to below ", count, ".");
  }
}

inline void check_size(Index size, Index expected, const char* argument) {
  if (size == expected) return;
  fail("partition: ", argument, " has ", size, " entries; expected ", expected, ".");
}

/// The indices of the tokens that lie in `range`.
inline Range find_range(Tokens tokens, Range range) {
  if (range.empty()) return {};
  const auto first = std::ranges::lower_bound(tokens, range.begin);
  const auto limit = first + std::min<Index>(range.size(), tokens.end() - first);
  return {first - tokens.begin(), std::lower_bound(first, limit, range.end) - tokens.begin()};
}

/// Calls `use(spans)` for each stored row of this query: one, unless batch rows or heads differ.
template <class Use>
void for_each_row(const RowTable& rows, Index query, const Use& use) {
  for (Index batch = 0; batch < rows.shape[0]; ++batch) {
    for (Index head = 0; head < rows.shape[1]; ++head) use(rows[rows.index({batch, head, query})]);
  }
}

/// The members of a set, rising. Those of a set that is stored as bits go into `storage`.
std::span<const Key> members_of(const KeySets& sets, SetId set, std::vector<Key>& storage);

}  // namespace maskwise::detail
