// The nodes of a mask expression.
#pragma once

#include <maskwise/mask.h>

#include <optional>
#include <variant>
#include <vector>

#include "mask/rules.h"

namespace maskwise::detail {

struct Prefix {
  Indices lengths;
};

struct Alibi {
  ConstView slopes;
  Align align;
};

struct Padding {
  Indices key_lengths;
  std::optional<Indices> query_lengths;
};

struct Documents {
  Indices ids;
  std::optional<Indices> key_ids;
};

struct Ragged {
  Indices offsets;
  std::optional<Indices> key_offsets;
  std::optional<Indices> lengths;
  std::optional<Indices> key_lengths;
};

/// A mask that divides the tokens into sequences.
using Division = std::variant<Padding, Documents, Ragged>;

struct Dense {
  ConstView array;
};

struct Select {
  ConstView indices;
};

struct Predicate {
  std::function<void(const Region&, const RegionReader&)> answer;
};

struct Not {
  Mask operand;
};

// A chain of & or of | is one node, so no operand of an All is an All, and none of an Any an Any.
struct All {
  std::vector<Mask> operands;
};

struct Any {
  std::vector<Mask> operands;
};

struct MaskNode {
  std::variant<Band, Prefix, Alibi, Division, Dense, SparseArray, Select, Predicate, Not, All, Any>
      value;
  int depth = 1;
};

/// The node's content if it is a Kind, or else null.
template <class Kind>
const Kind* as(const Mask& mask) {
  return mask.node() != nullptr ? std::get_if<Kind>(&mask.node()->value) : nullptr;
}

template <class... Kinds>
bool is_one_of(const Mask& mask) {
  return ((as<Kinds>(mask) != nullptr) || ...);
}

/// The masks that & joins to make this one.
std::vector<Mask> conjuncts(const Mask& mask);

struct SplitMask {
  std::vector<Mask> floats;  // The dense and sparse float arrays that & joins to the whole mask.
  Mask rest;
};

/// Tells both planners which arrays hide a pair by their sum with the call's bias. A plan has none:
/// what it hides stays hidden, and a call's bias is judged alone among the keys that it shows.
SplitMask split_floats(const Mask& mask);

}  // namespace maskwise::detail
