// Sorts tokens by their sequence, and selected keys by their number.
#include "mask/gpu/sequences.h"
#include "plan/gpu/reading.h"

namespace maskwise::detail::gpu {
namespace {

/// A bitonic sort by the whole block, which costs one look if the items are in order already.
template <int kThreads, class Less>
MASKWISE_DEVICE void sort(Key* items, Key count, const Less& less) {
  sync_block();
  bool is_unsorted = false;
  for (Key at = thread_index() + 1; at < count; at += kThreads) {
    is_unsorted = is_unsorted || less(items[at], items[at - 1]);
  }
  if (!sync_block_any(is_unsorted)) return;
  // Every comparison puts the lesser first, so the items past the end, being greatest, never move.
  for (Key half = 1; half < count; half *= 2) {
    for (Key distance = half; distance > 0; distance /= 2) {
      for (Key at = thread_index(); at < count; at += kThreads) {
        const Key partner = at ^ (distance == half ? half + (half - 1) : distance);
        if (partner < at || partner >= count) continue;
        const Key earlier = items[at];
        const Key later = items[partner];
        if (!less(later, earlier)) continue;
        items[at] = later;
        items[partner] = earlier;
      }
      sync_block();
    }
  }
}

/// A block takes one side of one batch row.
struct SortTokens {
  static constexpr int kThreads = 512;
  static constexpr int kWarps = kThreads / kLanes;

  struct Arguments {
    Divisions divisions;
    Scope scope;
    unsigned sides;
  };

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const auto side = static_cast<WhichSide>(block_index() % a.sides);
    const Sequences all{a.divisions, a.scope, block_index() / a.sides};
    Key* sorted = all.sorted(side) + 1;
    int* held_by_warp = shared_at<int>(0);
    Key count = 0;
    for (Key first = 0; first < all.tokens(side); first += kThreads) {
      const Key token = first + thread_index();
      const bool is_held = token < all.tokens(side) && all.holds(side, token);
      const Word held = ballot(is_held);
      if (lane_index() == 0) held_by_warp[warp_index()] = count_bits(held);
      sync_block();
      for (int warp = 0; warp < kWarps; ++warp) {
        if (is_held && warp == warp_index())
          sorted[count + count_bits(held & word_between(0, lane_index(), 0))] = token;
        count += held_by_warp[warp];
      }
      sync_block();
    }
    if (thread_index() == 0) sorted[-1] = count;
    sort<kThreads>(sorted, count, [&](Key token, Key other) {
      const int order = all.compare(side, token, side, other);
      return order != 0 ? order < 0 : token < other;
    });
  }
};

/// A block takes one batch row.
struct RankKeys {
  static constexpr int kThreads = 512;

  struct Arguments {
    Divisions divisions;
    Scope scope;
    Key* ranks;
  };

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const Sequences all{a.divisions, a.scope, block_index()};
    const Key* sorted = all.sorted(kKeys) + 1;
    Key* ranks = a.ranks + (all.batch * all.tokens(kKeys));
    for (Key key = thread_index(); key < all.tokens(kKeys); key += kThreads) ranks[key] = key;
    sync_block();
    for (Key at = thread_index(); at < sorted[-1]; at += kThreads) {
      const Key first = first_not_before(0, at, [&](Key other) {
        return all.compare(kKeys, sorted[other], kKeys, sorted[at]) < 0;
      });
      ranks[sorted[at]] = sorted[first] + (at - first);
    }
  }
};

/// A block takes one row of indices.
struct SortSelection {
  static constexpr int kThreads = 64;

  struct Arguments {
    Tensor indices;
    Key keys;
    Key* lists;
    Stretch* stretches;
  };

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const RowId id = grid_of(a.indices).id(block_index());
    const Row row = a.indices.row(id.batch, id.head, id.query);
    const auto size = static_cast<Key>(row.size);
    Key* list = a.lists + (block_index() * row.size);
    for (Key at = thread_index(); at < size; at += kThreads) {
      const Index key = row.integer(at);
      list[at] = key < 0 ? kNoKey : static_cast<Key>(smaller<Index>(key, a.keys - 1));
    }
    sort<kThreads>(list, size, [](Key key, Key other) { return key < other; });
    if (thread_index() > 0) return;
    const Key count = first_not_before(0, size, [&](Key at) { return list[at] != kNoKey; });
    a.stretches[block_index()] =
        count == 0 ? Stretch{}
                   : Stretch{list[0], list[count - 1] + 1, list, nullptr, count, 0, false};
  }
};

}  // namespace

void sort_tokens(const Stream& stream, const Divisions& divisions, const Scope& scope,
                 Index batches) {
  const unsigned sides = scope.sorted[kQueries] == scope.sorted[kKeys] ? 1 : 2;
  launch<SortTokens>(stream, batches * sides, SortTokens::kWarps * sizeof(int),
                     {divisions, scope, sides});
}

const Key* rank_keys(Stream& stream, const Divisions& divisions, const Scope& scope, Index batches,
                     Key keys) {
  Key* ranks = stream.take<Key>(batches * keys);
  launch<RankKeys>(stream, batches, 0, {divisions, scope, ranks});
  return ranks;
}

Table scan_selection(Stream& stream, const Tensor& indices, Key keys) {
  const RowGrid grid = grid_of(indices);
  auto* stretches = stream.take<Stretch>(grid.rows());
  launch<SortSelection>(stream, grid.rows(), 0,
                        {indices, keys, stream.take<Key>(indices.elements()), stretches});
  return {grid, nullptr, stretches};
}

}  // namespace maskwise::detail::gpu
