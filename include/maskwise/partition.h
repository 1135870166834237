// What maskwise.distributed needs of a plan to divide it between ranks. This header serves the
// bindings: maskwise.h leaves it out, and it may change in any release.
//
// Lists of tokens rise strictly. Results go into the caller's arrays, which must fit the plan.
#pragma once

#include <maskwise/plan.h>

#include <cstdint>
#include <span>

namespace maskwise::detail {

using Tokens = std::span<const std::int32_t>;

/// For each query, the keys that it sees, summed over batch rows and heads.
void count_pairs(const Plan& plan, std::span<std::int64_t> pairs);

/// Orders the tokens of a square plan so that those of one document are neighbours, even if it is
/// scattered. `shared[i]` estimates the keys that `order[i - 1]` and `order[i]` both see, which two
/// ranks would both need if one's tokens ended there and the other's began.
void line_up(const Plan& plan, std::span<std::int32_t> order, std::span<std::int64_t> shared);

/// For each key, whether any of the queries sees it, in any batch row or head.
void mark_seen(const Plan& plan, Tokens queries, std::span<bool> seen);

/// The plan for these queries and keys alone, numbered from 0. Dropout keeps the pairs that it
/// would keep in the whole. The plan's batch and heads are those given, or 1.
Plan restricted(const Plan& plan, std::int64_t batch, std::int64_t heads, Tokens queries,
                Tokens keys);

/// A hash of the shape, the visible pairs and the biases. One mask gives one hash in any process.
std::uint64_t fingerprint(const Plan& plan);

}  // namespace maskwise::detail
