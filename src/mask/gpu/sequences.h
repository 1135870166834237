// Finds a query's sequence, on the device. Numbers that are out of range are clamped.
#pragma once

#include "base/gpu/kernel.h"
#include "mask/gpu/kernels.h"

namespace maskwise::detail::gpu {

MASKWISE_DEVICE Index number_at(const Numbers& numbers, Index batch, Index index) {
  return Row{numbers.data + (batch * numbers.batch_stride), numbers.dtype, numbers.size,
             numbers.stride}
      .integer(index);
}

/// For a side without ids.
MASKWISE_DEVICE Range tokens_of_slot(const TokenLabels& side, Index batch, Index slot) {
  Range whole{0, side.tokens};
  if (side.offsets.data != nullptr) {
    whole = {number_at(side.offsets, batch, slot), number_at(side.offsets, batch, slot + 1)};
  }
  const bool has_lengths = side.lengths.data != nullptr;
  return real_tokens(whole, has_lengths ? number_at(side.lengths, batch, slot) : side.tokens,
                     side.tokens);
}

/// Negative for a token that is in no sequence.
MASKWISE_DEVICE Index label_of(const TokenLabels& side, Index batch, Key token) {
  if (side.ids.data != nullptr) return number_at(side.ids, batch, token);
  Index slot = 0;
  if (side.offsets.data != nullptr) {
    const Index slots = side.offsets.size - 1;
    slot = first_not_before<Index>(
        0, slots, [&](Index at) { return number_at(side.offsets, batch, at + 1) <= token; });
    if (slot == slots) return -1;
  }
  return tokens_of_slot(side, batch, slot).contains(token) ? slot : -1;
}

/// The sequences of one batch row.
struct Sequences {
  const Divisions& divisions;
  const Scope& scope;
  Index batch;

  MASKWISE_DEVICE Key tokens(WhichSide side) const {
    return divisions.sides[lowest_bit(scope.divisions)][side].tokens;
  }

  /// Its first entry counts the others.
  MASKWISE_DEVICE Key* sorted(WhichSide side) const {
    return scope.sorted[side] + (scope.varies_by_batch ? batch * (tokens(side) + 1) : 0);
  }

  MASKWISE_DEVICE bool holds(WhichSide side, Key token) const {
    for (unsigned rest = scope.divisions; rest != 0; rest &= rest - 1) {
      if (label_of(divisions.sides[lowest_bit(rest)][side], batch, token) < 0) return false;
    }
    return true;
  }

  /// Negative, 0 or positive, as the first token's sequence comes before, is, or follows the
  /// second's.
  MASKWISE_DEVICE int compare(WhichSide side, Key token, WhichSide other_side, Key other) const {
    for (unsigned rest = scope.divisions; rest != 0; rest &= rest - 1) {
      const auto& sides = divisions.sides[lowest_bit(rest)];
      const Index label = label_of(sides[side], batch, token);
      const Index other_label = label_of(sides[other_side], batch, other);
      if (label != other_label) return label < other_label ? -1 : 1;
    }
    return 0;
  }
};

/// The tokens of one side of a sequence.
struct Members {
  Key count;
  Key first;
  const Key* list;  // Null if they are neighbours.

  MASKWISE_DEVICE Key at(Index position) const {
    return list != nullptr ? list[position] : first + static_cast<Key>(position);
  }
};

MASKWISE_DEVICE Members members_of(const Sequences& all, WhichSide side, Key query) {
  if (all.scope.sorted[side] == nullptr) {
    const auto& sides = all.divisions.sides[lowest_bit(all.scope.divisions)];
    const Range tokens =
        tokens_of_slot(sides[side], all.batch, label_of(sides[kQueries], all.batch, query));
    return {static_cast<Key>(tokens.size()), static_cast<Key>(tokens.begin), nullptr};
  }
  const Key* sorted = all.sorted(side) + 1;
  const auto order = [&](Key at) { return all.compare(side, sorted[at], kQueries, query); };
  const Key begin = first_not_before(0, sorted[-1], [&](Key at) { return order(at) < 0; });
  const Key count =
      first_not_before(begin, sorted[-1], [&](Key at) { return order(at) == 0; }) - begin;
  if (count == 0) return {};
  sorted += begin;
  return {count, sorted[0], sorted[count - 1] - sorted[0] == count - 1 ? nullptr : sorted};
}

struct Located {
  Place place;
  Members keys;  // None for a query that is in no sequence.
};

MASKWISE_DEVICE Located locate(const Sequences& all, Key query, Key queries, Key keys) {
  if (all.scope.divisions == 0) return {{0, query, queries, keys}, {keys, 0, nullptr}};
  if (!all.holds(kQueries, query)) return {};
  const Members own = members_of(all, kQueries, query);
  const bool are_alike =
      all.scope.sorted[kKeys] != nullptr && all.scope.sorted[kKeys] == all.scope.sorted[kQueries];
  const Members seen = are_alike ? own : members_of(all, kKeys, query);
  const Key position =
      own.list == nullptr
          ? query - own.first
          : first_not_before(0, own.count, [&](Key at) { return own.list[at] < query; });
  return {{0, position, own.count, seen.count}, seen};
}

}  // namespace maskwise::detail::gpu
