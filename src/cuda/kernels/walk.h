// Which tiles a thread block works on. All its threads take the same walk. They read the plan once
// for each run of tiles that are alike.
#pragma once

#include "cuda/kernels/rows.h"
#include "cuda/kernels/shares.h"

namespace maskwise::detail::gpu {

// A tile's traits share a word, since the compiler would pack bools at each use.
inline constexpr unsigned kIsPartial = 1U << 8U;
inline constexpr unsigned kIsBiased = 1U << 9U;
inline constexpr unsigned kHasOptions = 1U << 10U;

MASKWISE_DEVICE unsigned traits_of(const Call& call) { return call.only_scales ? 0 : kHasOptions; }

/// The pairs of one head from a query and a key on. Its sizes are the kernel's.
struct Tile {
  Key head;
  Key query;
  Key key;
  unsigned traits;

  MASKWISE_DEVICE bool exists() const { return key != kNoKey; }
  /// Whether a pair may be hidden. Queries past the last are left out of this.
  MASKWISE_DEVICE bool is_partial() const { return (traits & kIsPartial) != 0; }
  MASKWISE_DEVICE bool is_biased() const { return (traits & kIsBiased) != 0; }
  /// Whether its scores are just the products times a positive scale.
  MASKWISE_DEVICE bool is_only_scaled() const { return (traits & (kIsBiased | kHasOptions)) == 0; }
};

/// How many of the word's lowest bits are all set.
MASKWISE_DEVICE int low_ones(Word word) { return count_bits(word & ~(word + 1)); }

/// The tiles of kKeys keys that some of kQueries queries see.
template <int kQueries, int kKeys>
class KeyWalk {
 public:
  MASKWISE_DEVICE KeyWalk(const Call& call, const Share& share) : call_(call), first_(share.first) {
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
    if (share.splits > 1 && next_ < end_) {
      const Key each = (((end_ - next_ - 1) / (share.splits * kKeys)) + 1) * kKeys;
      next_ += share.split * each;
      end_ = smaller(end_, next_ + each);
    }
  }

  /// The query of one of the block's rows. It is past the last for a row that is spare, or is the
  /// row kernel's.
  MASKWISE_DEVICE RowId row(int number) const {
    const bool is_owned = ((flags_ >> (number / kBlockRows)) & 1U) != 0;
    if (!is_owned) return {first_.batch, first_.head, call_.shape.queries};
    const RowId row{first_.batch, first_.head, first_.query + number};
    return kQueries == kBlockRows ? unpacked(call_, row) : row;
  }

  MASKWISE_DEVICE Tile next() {
    if (next_ >= full_end_ && !find_run()) return {0, 0, kNoKey, 0};
    next_ += kKeys;
    return {static_cast<Key>(first_.head), static_cast<Key>(first_.query), next_ - kKeys,
            flags_ | (next_ > full_end_ ? kIsPartial : 0)};
  }

 private:
  static constexpr int kParts = (kQueries + kBlockRows - 1) / kBlockRows;
  static constexpr unsigned kHasForeignRows = 1U << kParts;

  MASKWISE_DEVICE RowId row_of(int part) const {
    const int offset = part * kBlockRows;
    return {first_.batch, first_.head, first_.query + offset};
  }

  /// Goes on to the next tile that is seen, and finds where the full ones from there end.
  MASKWISE_DEVICE bool find_run() {
    const int shift = call_.plan.cell_shift;
    while (next_ < end_) {
      const int cell = next_ >> shift;
      Cells all{0, (flags_ & kHasForeignRows) == 0 ? ~Word{0} : 0};
      MASKWISE_UNROLLED
      for (int part = 0; part < kParts; ++part) {
        if (((flags_ >> part) & 1U) == 0) continue;
        const Cells cells = cells_at(call_.plan, row_of(part), cell / 32);
        all = {all.seen | cells.seen, all.full & cells.full};
      }
      const Word ahead = all.seen >> (cell % 32);
      if ((ahead & 1U) != 0) {
        full_end_ = smaller((cell + low_ones(all.full >> (cell % 32))) << shift, end_);
        return true;
      }
      next_ = (cell + (ahead == 0 ? 32 - (cell % 32) : lowest_bit(ahead))) << shift;
    }
    return false;
  }

  const Call& call_;
  RowId first_;
  Key next_ = kNoKey;
  Key full_end_ = 0;
  Key end_ = 0;
  unsigned flags_ = traits_of(call_);  // And a bit for each part that it owns: registers are short.
};

/// The tiles of kQueries queries, in all heads of a group, that see some of kKeys keys. `first`
/// names a key head and a key.
template <int kQueries, int kKeys>
class QueryWalk {
 public:
  MASKWISE_DEVICE QueryWalk(const Backward& pass, RowId first)
      : pass_(pass), first_(first), head_((static_cast<Key>(first.head) * pass.call.group) - 1) {}

  MASKWISE_DEVICE Tile next() {
    if (next_ >= run_end_ && !find_run()) return {0, 0, kNoKey, 0};
    next_ += kQueries;
    return {head_, next_ - kQueries, key(), traits_};
  }

 private:
  MASKWISE_DEVICE Key key() const { return static_cast<Key>(first_.query); }
  // The keys lie in one cell, or in two of the same word.
  MASKWISE_DEVICE int first_cell() const { return key() >> pass_.call.plan.cell_shift; }
  MASKWISE_DEVICE int last_cell() const {
    return (smaller(key() + kKeys, pass_.call.plan.keys) - 1) >> pass_.call.plan.cell_shift;
  }

  /// Each lane looks at one of the next blocks of queries.
  MASKWISE_DEVICE bool find_run() {
    const Call& call = pass_.call;
    for (;; next_ += kLanes * kBlockRows) {
      while (next_ >= end_) {
        if (!take_next_head()) return false;
      }
      const Key query = next_ + (lane_index() * kBlockRows);
      const RowId row{first_.batch, head_, query < end_ ? query : next_};
      const BlockSummary block = block_at(call.plan, row);
      const Cells cells = cells_at(call.plan, row, first_cell() / 32);
      const Word own = (Word{1} << (first_cell() % 32)) | (Word{1} << (last_cell() % 32));
      const Word seen = ballot(query < end_ && (cells.seen & own) != 0 && key() < block.end &&
                               key() + kKeys > block.begin && !is_sparse(call, block));
      if (seen == 0) continue;
      const int skipped = lowest_bit(seen);
      Word alike = seen >> skipped;
      const auto of_first = [&](bool condition, unsigned trait) {
        const Word all = ballot(condition) >> skipped;
        alike &= (all & 1U) != 0 ? all : ~all;
        return (all & 1U) != 0 ? trait : 0;
      };
      traits_ = of_first((cells.full & own) != own || key() + kKeys > call.plan.keys, kIsPartial);
      traits_ |= of_first(block.is_biased, kIsBiased) | traits_of(call);
      next_ += skipped * kBlockRows;
      run_end_ = smaller(end_, next_ + (low_ones(alike) * kBlockRows));
      return true;
    }
  }

  MASKWISE_DEVICE bool take_next_head() {
    const PlanView& plan = pass_.call.plan;
    if (head_ + 1 == (first_.head + 1) * pass_.call.group) return false;
    ++head_;
    Range queries = plan.formula.band.queries_of_any({key(), key() + kKeys});
    if (pass_.viewers != nullptr) {
      const RowGrid heads{{plan.grid.shape[0], plan.grid.shape[1], 1}};
      const Range* viewers =
          pass_.viewers + (heads.index({first_.batch, head_, 0}) * plan.cell_count());
      queries = overlap(queries, hull(viewers[first_cell()], viewers[last_cell()]));
    }
    const KeyRange real = clipped(queries, plan.queries);
    next_ = real.begin / kBlockRows * kBlockRows;
    end_ = real.end;
    return true;
  }

  const Backward& pass_;
  RowId first_;
  Key head_;
  Key next_ = 0;
  Key run_end_ = 0;
  Key end_ = 0;
  unsigned traits_ = 0;
};

}  // namespace maskwise::detail::gpu
