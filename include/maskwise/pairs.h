// A plan's pairs, some rows at a time, for an adapter that computes with its framework's own
// operations. This header serves the bindings: maskwise.h leaves it out, and it may change in any
// release.
#pragma once

#include <maskwise/attention.h>

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace maskwise::detail {

/// The plan that `backward` would run, on the host. It waits for a GPU, and copies the floats that
/// the mask adds, but not the call's bias. The call has pairs.
Plan host_plan(const Inputs& inputs, const MaskOrPlan& mask, const Options& options);

/// Whether the call's bias is a table by distance.
bool takes_table(const Plan& plan);

/// The first index, and how many, along batch, head and query. They lie inside the plan's shape.
struct Rows {
  std::array<std::int64_t, 3> first;
  std::array<std::int64_t, 3> size;
};

struct SeenKeys {
  std::vector<std::int64_t> keys;  ///< Those that any row sees, rising.
  std::int64_t plain = 0;          ///< So many of the first are seen by all, with nothing added.
  bool has_blind_rows = false;
  /// The rows' size, with 1 along an axis where neither the pairs nor what is added differ.
  std::array<std::int64_t, 3> distinct{};
};

SeenKeys seen_keys(const Plan& plan, const Rows& rows);

// `keys` are the last of those that these rows see. The results are row-major.

/// What the mask and ALiBi add to each score: -inf for a hidden pair. T is float or double.
template <class T>
void write_addends(const Plan& plan, const Rows& rows, std::span<const std::int64_t> keys,
                   T* addends);

/// How far each key is from its query, for a plan that takes a table.
void write_distances(const Plan& plan, const Rows& rows, std::span<const std::int64_t> keys,
                     std::int64_t* distances);

/// Whether dropout keeps each pair.
void write_kept(double dropout, std::uint64_t seed, const Rows& rows,
                std::span<const std::int64_t> keys, bool* kept);

}  // namespace maskwise::detail
