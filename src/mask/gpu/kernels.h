// The planner's kernels, as the host sees them.
#pragma once

#include "mask/rules.h"
#include "plan/gpu/plan_view.h"

namespace maskwise::detail::gpu {

inline constexpr int kMostDivisions = 4;

/// An IndexArray, on the device. Its data is null if there is none.
struct Numbers {
  std::byte* data;
  Index batch_stride;
  Index stride;
  Key size;
  DType dtype;
};

/// A Side, on the device.
struct TokenLabels {
  Key tokens;
  Numbers ids;
  Numbers offsets;
  Numbers lengths;
};

enum WhichSide : std::uint8_t { kQueries, kKeys };

struct Divisions {
  TokenLabels sides[kMostDivisions][2];
  int count;
};

/// The sequences that some of the divisions define together.
struct Scope {
  unsigned divisions;  // A bit for each.
  bool varies_by_batch;
  // For each side and batch row: how many tokens are in sequences, and then those tokens, by
  // sequence. Null where a token's slot says as much: for one division at most, without ids.
  Key* sorted[2];
};

/// Gives each row a stretch that depends on its place in its sequence.
struct Rule {
  enum class Kind : std::uint8_t { kSequence, kBand, kPrefix, kAnchor };

  Kind kind;
  std::uint8_t scope = 0;
  Band band{};
  Numbers lengths{};
  Stretch* stretches =
      nullptr;  // For each row of the plan. kAnchor writes the plan's anchors instead.
};

struct Structure {
  Divisions divisions;
  Few<Scope, kMostDivisions + 1> scopes;
  Few<Rule, kMostTables + 1> rules;
};

/// Fills `scope.sorted`, of which both may be one array.
void sort_tokens(const Stream& stream, const Divisions& divisions, const Scope& scope,
                 Index batches);

/// The keys that each row of an array shows. A float row is judged alone; `shown`, unless it is
/// null, gets its entries, with zeros for the hidden ones.
Table scan_array(Stream& stream, const Tensor& array, Key keys, const Tensor& shown);

Table scan_selection(Stream& stream, const Tensor& indices, Key keys);

/// The ranks of PlannedDistances, for a scope that has been sorted.
const Key* rank_keys(Stream& stream, const Divisions& divisions, const Scope& scope, Index batches,
                     Key keys);

/// From a table of blocks to one of tokens. Its rows are lists of at most `listed` blocks, or bits
/// if that is 0.
Table widen_blocks(Stream& stream, const Table& small, Index listed, BlockSize size,
                   const Shape& shape);

/// Applies the rules, and writes the plan's summaries.
void summarise(const Stream& stream, const Structure& structure, const PlanView& plan);

}  // namespace maskwise::detail::gpu
