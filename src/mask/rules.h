// The arithmetic of masks, which the host's planner and the GPU's share.
#pragma once

#include <maskwise/mask.h>

#include "base/range.h"

namespace maskwise::detail {

/// A float entry this far below its row's largest is hidden. exp(-8192) is 0 in every float type,
/// by a margin that no sane score makes up, and -1e4 is still past it.
inline constexpr double kHidingDepth = 8192;

/// Further than any two positions are apart, and small enough to add to them.
inline constexpr Index kUnbounded = Index{1} << 40;

/// Where a query stands in its sequence.
struct Place {
  Index sequence;
  Index position;
  Index queries;  // The sequence's real lengths.
  Index keys;
};

/// The position of the key that the query lines up with, which may lie outside the sequence.
constexpr Index aligned_position(const Place& place, Align align) {
  return place.position + (align == Align::kBottomRight ? place.keys - place.queries : 0);
}

struct Band {
  Index left;
  Index right;
  Align align;

  constexpr Range positions(const Place& place) const {
    const Index middle = aligned_position(place, align);
    return {middle - left, middle + right + 1};
  }
};

/// The real tokens of a slot: its first `length`. Numbers that are out of range are clamped.
constexpr Range real_tokens(Range slot, Index length, Index tokens) {
  const Index begin = std::clamp<Index>(slot.begin, 0, tokens);
  const Index end = std::clamp(slot.end, begin, tokens);
  return {begin, begin + std::clamp<Index>(length, 0, end - begin)};
}

}  // namespace maskwise::detail
