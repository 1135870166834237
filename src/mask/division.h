// What padding, documents and ragged mean: each labels the tokens with their sequence.
#pragma once

#include <maskwise/plan.h>

#include <optional>
#include <vector>

#include "mask/index_array.h"
#include "mask/node.h"

namespace maskwise::detail {

/// How a mask divides the queries, or the keys. Without `ids` and `offsets`, they are one slot.
struct Side {
  Index tokens;
  const char* name;
  std::optional<IndexArray> ids{};
  std::optional<IndexArray> offsets{};
  std::optional<IndexArray> lengths{};

  bool varies_by_batch() const;
};

struct Sides {
  Side queries;
  Side keys;
  bool are_alike;  // Whether they have the same arrays.

  bool varies_by_batch() const { return queries.varies_by_batch() || keys.varies_by_batch(); }
  bool varies_by_query() const { return queries.ids || queries.offsets || queries.lengths; }
};

/// Throws if the mask's arrays don't fit the shape. Reads none of their entries.
Sides sides_of(const Division& division, const Shape& shape);

/// Neighbouring tokens of one sequence.
struct Piece {
  Range tokens;
  Index label;  // Not negative.
};

/// The pieces of one batch row, in order and none of them empty. Tokens in no piece are in no
/// sequence. A query sees the keys that have its label. An entry that makes no sense throws, unless
/// `clamps` is set.
std::vector<Piece> label_tokens(const Side& side, Index batch, bool clamps);

}  // namespace maskwise::detail
