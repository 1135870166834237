// Which tokens a thread block owns.
#pragma once

#include "base/gpu/kernel.h"
#include "cuda/kernels.h"

namespace maskwise::detail::gpu {

/// Gives each thread block kTokens tokens of one head of one batch row.
template <int kTokens>
struct Blocks {
  Index batches;
  Index heads;
  Index tokens;

  constexpr RowGrid grid() const { return {{batches, heads, divide_up(tokens, kTokens)}}; }
  constexpr Index count() const { return grid().rows(); }

  /// The block's first token. Under a causal mask, the last queries and the first keys have most
  /// work, and should start first.
  MASKWISE_DEVICE RowId first(Owner owner, unsigned number = block_index()) const {
    const auto each = static_cast<unsigned>(grid().shape[2]);
    const unsigned head = number / each;
    const unsigned block = number % each;
    const unsigned token = (owner == Owner::kQueries ? each - 1 - block : block) * kTokens;
    return {head / static_cast<unsigned>(heads), head % static_cast<unsigned>(heads), token};
  }
};

template <int kTokens>
constexpr Blocks<kTokens> blocks_of(const Call& call, Owner owner) {
  if (owner == Owner::kQueries) return {call.shape.batch, call.shape.heads, call.shape.queries};
  return {call.shape.batch, call.key_heads, call.shape.keys};
}

/// A thread block's queries, and which of how many equal parts of their keys it takes.
struct Share {
  RowId first;
  int split = 0;
  int splits = 1;

  /// Where a row's results go, in tensors that have a batch row for each split.
  constexpr RowId place_of(RowId row) const {
    return {(row.batch * splits) + split, row.head, row.query};
  }
};

/// The forward pass's thread blocks. Only those of kBlockRows queries pack heads and split keys.
template <int kQueries>
struct Shares {
  const Forward& pass;

  constexpr Index count() const { return packs().count() * pass.splits; }

  MASKWISE_DEVICE Share own() const {
    if constexpr (kQueries != kBlockRows) {
      return {blocks_of<kQueries>(pass.call, Owner::kQueries).first(Owner::kQueries)};
    } else {
      RowId first = packs().first(Owner::kQueries, block_index() / pass.splits);
      const auto pack = static_cast<int>(first.head);
      const int each = pass.call.packs_in_group();
      first.head = (pack / each * pass.call.group) + (pack % each * pass.call.packed_heads);
      return {first, static_cast<int>(block_index() % pass.splits), pass.splits};
    }
  }

  constexpr Blocks<kQueries> packs() const {
    const Call& call = pass.call;
    return {call.shape.batch, call.key_heads * call.packs_in_group(), call.shape.queries};
  }
};

/// The query that a row of a block of kBlockRows stands for. `row` has the block's first head, and
/// counts on past its queries into those of the next heads. A spare row gets a query past the last.
MASKWISE_DEVICE RowId unpacked(const Call& call, RowId row) {
  if (call.packed_heads == 1) return row;
  const int slot = static_cast<int>(row.query) * call.packed_heads / kBlockRows;
  if ((static_cast<int>(row.head) % call.group) + slot >= call.group)
    return {row.batch, row.head, call.shape.queries};
  return {row.batch, row.head + slot,
          (static_cast<int>(row.query) * call.packed_heads % kBlockRows) / call.packed_heads};
}

}  // namespace maskwise::detail::gpu
