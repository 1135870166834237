// The nodes of a mask expression.
#pragma once

#include <maskwise/mask.h>
#include <maskwise/plan.h>

#include <array>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "mask/rules.h"

namespace maskwise::detail {

struct Prefix {
  Indices lengths;
};

struct Distances {
  std::optional<ConstView> slopes;  // Missing if the call's bias is a table.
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

struct Tree {
  Indices parents;
};

struct Dense {
  ConstView array;
};

struct Select {
  ConstView indices;
};

struct Blocks {
  std::variant<Dense, Select> picks;
  BlockSize size;
};

struct GridAxis {
  Index length = 1;
  Index size = 1;
  Index dilation = 1;
};

struct Grid {
  std::array<GridAxis, 3> axes;  // A single axis is the middle one.
  Edges edges;
  Index start;

  Index tokens() const { return axes[0].length * axes[1].length * axes[2].length; }
};

struct Predicate {
  std::function<void(const Region&, const RegionReader&)> for_region;
  std::function<void(const PairList&, const RegionReader&)> for_list;  // Optional.
};

struct Not {
  Mask operand;
};

// A chain of & or of | is a tree of these, of any height. `operands_of` lists it.
struct All {
  std::array<Mask, 2> halves;
};

struct Any {
  std::array<Mask, 2> halves;
};

struct MaskNode {
  std::variant<Band, Prefix, Distances, Division, Tree, Grid, Blocks, Dense, SparseArray, Select,
               Predicate, Not, All, Any>
      value;
  int depth = 1;  // A chain counts once.
  int leaves = 1;
  /// The most that one of its leaves would read of pairs that the rest of the mask may hide.
  Index entries = 0;

  ~MaskNode();
};

/// The masks directly under a Not, an All or an Any.
std::span<const Mask> children_of(const MaskNode& node);

inline Index entries_of(const Mask& mask) {
  return mask.node() != nullptr ? mask.node()->entries : 0;
}

/// The node's content if it is a Kind, or else null.
template <class Kind>
const Kind* as(const Mask& mask) {
  return mask.node() != nullptr ? std::get_if<Kind>(&mask.node()->value) : nullptr;
}

template <class... Kinds>
bool is_one_of(const Mask& mask) {
  return ((as<Kinds>(mask) != nullptr) || ...);
}

/// Calls `use(mask)` from left to right, for the masks that `is_opened(mask)` leaves closed.
template <class IsOpened, class Use>
void for_each_part(std::span<const Mask> masks, const IsOpened& is_opened, const Use& use) {
  std::vector<std::span<const Mask>> waiting;
  while (!masks.empty() || !waiting.empty()) {
    if (masks.empty()) {
      masks = waiting.back();
      waiting.pop_back();
    }
    const Mask& mask = masks.front();
    masks = masks.subspan(1);
    if (!is_opened(mask)) {
      use(mask);
      continue;
    }
    if (!masks.empty()) waiting.push_back(masks);
    masks = children_of(*mask.node());
  }
}

/// None of them is a Chain itself.
template <class Chain>
std::vector<Mask> operands_of(const Chain& chain) {
  std::vector<Mask> operands;
  for_each_part(chain.halves, is_one_of<Chain>,
                [&](const Mask& mask) { operands.push_back(mask); });
  return operands;
}

/// The masks that & joins to make this one.
std::vector<Mask> conjuncts(const Mask& mask);

/// Whether the call's bias is a table by distance.
bool takes_table(const MaskOrPlan& mask);

struct SplitMask {
  std::vector<Mask> floats;  // The dense and sparse float arrays that & joins to the whole mask.
  Mask rest;
};

/// Tells both planners which arrays hide a pair by their sum with the call's bias. A plan has none:
/// what it hides stays hidden, and a call's bias is judged alone among the keys that it shows.
SplitMask split_floats(const Mask& mask);

}  // namespace maskwise::detail
