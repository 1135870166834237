// Which tiles a thread block works on. All its threads take the same walk.
#pragma once

#include "cuda/kernels/rows.h"

namespace maskwise::detail::gpu {

/// The pairs of one head from a query and a key on. Its sizes are the kernel's.
struct Tile {
  Key head;
  Key query;
  Key key;
  bool is_partial;  // Whether a pair may be hidden. Queries past the last are left out of this.
  bool is_biased;

  MASKWISE_DEVICE bool exists() const { return key != kNoKey; }
};

MASKWISE_DEVICE Cells cells_at(const PlanView& plan, RowId row, int word) {
  return plan.cells != nullptr ? plan.cells[(plan.block_of(row) * plan.cell_words()) + word]
                               : Cells{~Word{0}, ~Word{0}};
}

/// The tiles of kKeys keys that some of kQueries queries see.
template <int kQueries, int kKeys>
class KeyWalk {
 public:
  MASKWISE_DEVICE KeyWalk(const Call& call, RowId first) : call_(call), first_(first) {
    MASKWISE_UNROLLED
    for (int part = 0; part < kParts; ++part) {
      if (row_of(part).query >= call.shape.queries) continue;
      const BlockSummary block = block_at(call.plan, row_of(part));
      if (is_sparse(call, block)) {
        flags_ |= kHasForeignRows;
        continue;
      }
      flags_ |= (1U << part) | (block.is_biased ? kIsBiased : 0);
      next_ = smaller(next_, block.begin / kKeys * kKeys);
      end_ = larger(end_, block.end);
    }
  }

  /// False for a row that is past the last, or is the row kernel's.
  MASKWISE_DEVICE bool owns(int row) const {
    return first_.query + row < call_.shape.queries && ((flags_ >> (row / kBlockRows)) & 1U) != 0;
  }

  MASKWISE_DEVICE Tile next() {
    const int shift = call_.plan.cell_shift;
    while (next_ < end_) {
      const int cell = next_ >> shift;
      Cells all{0, ~Word{0}};
      MASKWISE_UNROLLED
      for (int part = 0; part < kParts; ++part) {
        if (((flags_ >> part) & 1U) == 0) continue;
        const Cells cells = cells_at(call_.plan, row_of(part), cell / 32);
        all = {all.seen | cells.seen, all.full & cells.full};
      }
      const Word ahead = all.seen >> (cell % 32);
      if ((ahead & 1U) == 0) {
        next_ = (cell + (ahead == 0 ? 32 - (cell % 32) : lowest_bit(ahead))) << shift;
        continue;
      }
      next_ += kKeys;
      const bool is_full = ((all.full >> (cell % 32)) & 1U) != 0 && next_ <= call_.plan.keys &&
                           (flags_ & kHasForeignRows) == 0;
      return {static_cast<Key>(first_.head), static_cast<Key>(first_.query), next_ - kKeys,
              !is_full, (flags_ & kIsBiased) != 0};
    }
    return {0, 0, kNoKey, false, false};
  }

 private:
  static constexpr int kParts = (kQueries + kBlockRows - 1) / kBlockRows;
  static constexpr unsigned kHasForeignRows = 1U << kParts;
  static constexpr unsigned kIsBiased = 2U << kParts;

  MASKWISE_DEVICE RowId row_of(int part) const {
    const int offset = part * kBlockRows;
    return {first_.batch, first_.head, first_.query + offset};
  }

  const Call& call_;
  RowId first_;
  Key next_ = kNoKey;
  Key end_ = 0;
  unsigned flags_ = 0;  // A bit for each part that it owns, and those above: registers are short.
};

/// The tiles of kQueries queries, in all heads of a group, that see some of kKeys keys. `first`
/// names a key head and a key.
template <int kQueries, int kKeys>
class QueryWalk {
 public:
  MASKWISE_DEVICE QueryWalk(const Backward& pass, RowId first)
      : pass_(pass), first_(first), head_((static_cast<Key>(first.head) * pass.call.group) - 1) {}

  MASKWISE_DEVICE Tile next() {
    const Call& call = pass_.call;
    const auto key = static_cast<Key>(first_.query);
    const int cell = key >> call.plan.cell_shift;
    for (;; next_ += kBlockRows) {
      while (next_ >= end_) {
        if (!take_next_head(cell)) return {0, 0, kNoKey, false, false};
      }
      if (next_ % kBlockRows != 0) break;
      const RowId row{first_.batch, head_, next_};
      const BlockSummary block = block_at(call.plan, row);
      const Cells cells = cells_at(call.plan, row, cell / 32);
      is_partial_ = ((cells.full >> (cell % 32)) & 1U) == 0 || key + kKeys > call.plan.keys;
      is_biased_ = block.is_biased;
      if (((cells.seen >> (cell % 32)) & 1U) != 0 && key < block.end && key + kKeys > block.begin &&
          !is_sparse(call, block))
        break;
    }
    next_ += kQueries;
    return {head_, next_ - kQueries, key, is_partial_, is_biased_};
  }

 private:
  MASKWISE_DEVICE bool take_next_head(int cell) {
    const Call& call = pass_.call;
    if (head_ + 1 == (first_.head + 1) * call.group) return false;
    ++head_;
    next_ = 0;
    end_ = call.plan.queries;
    if (pass_.viewers != nullptr) {
      const RowGrid heads{{call.plan.grid.shape[0], call.plan.grid.shape[1], 1}};
      const Viewers viewers =
          pass_.viewers[(heads.index({first_.batch, head_, 0}) * call.plan.cell_count()) + cell];
      next_ = viewers.begin * kBlockRows;
      end_ = smaller(end_, viewers.end * kBlockRows);
    }
    return true;
  }

  const Backward& pass_;
  RowId first_;
  Key head_;
  Key next_ = 0;
  Key end_ = 0;
  bool is_partial_ = false;
  bool is_biased_ = false;
};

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
  MASKWISE_DEVICE RowId first(Owner owner) const {
    const auto each = static_cast<unsigned>(grid().shape[2]);
    const unsigned head = block_index() / each;
    const unsigned block = block_index() % each;
    const unsigned token = (owner == Owner::kQueries ? each - 1 - block : block) * kTokens;
    return {head / static_cast<unsigned>(heads), head % static_cast<unsigned>(heads), token};
  }
};

template <int kTokens>
constexpr Blocks<kTokens> blocks_of(const Call& call, Owner owner) {
  if (owner == Owner::kQueries) return {call.shape.batch, call.shape.heads, call.shape.queries};
  return {call.shape.batch, call.key_heads, call.shape.keys};
}

}  // namespace maskwise::detail::gpu
