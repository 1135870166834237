// What padding, documents and ragged mean: each labels the tokens with their sequence.
#pragma once

#include <maskwise/plan.h>

#include <functional>
#include <vector>

#include "mask/node.h"

namespace maskwise::detail {

/// Neighbouring tokens of one sequence.
struct Piece {
  Range tokens;
  Index label;  // Not negative.
};

/// The pieces of one batch row, in order and none of them empty. Tokens in no piece are in no
/// sequence. A query sees the keys that have its label.
struct Labels {
  std::vector<Piece> queries;
  std::vector<Piece> keys;
};

struct Labeller {
  bool varies_by_batch;
  bool varies_by_query;
  std::function<Labels(Index batch)> label;  // Throws on an entry that makes no sense.
};

/// Throws if the mask's arrays don't fit the shape.
Labeller make_labeller(const Division& division, const Shape& shape);

}  // namespace maskwise::detail
