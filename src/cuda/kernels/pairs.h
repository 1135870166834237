// From products to scores, weights and gradients, for a warp's part of a tile. The tensor-core and
// plain kernels share all of this.
#pragma once

#include "cuda/kernels/fragment.h"
#include "cuda/kernels/walk.h"

namespace maskwise::detail::gpu {

/// For each query of a tile, which of its kKeys keys it sees. It lies in shared memory.
template <int kQueries, int kKeys>
struct TileBits {
  static constexpr int kWords = (kKeys + 31) / 32;

  Word words[kQueries][kWords];

  /// Each warp writes an equal run of rows. `row_of(number)` names a row's query, which sees
  /// nothing if it is past the last.
  template <int kThreads, class RowOf>
  MASKWISE_DEVICE void fill(const PlanView& plan, Key key, const RowOf& row_of) {
    constexpr int kOfWarp = kQueries * kWords / (kThreads / kLanes);
    const int thread = thread_index_afresh();
    MASKWISE_UNROLLED_BY(1)
    for (int own = thread % kLanes; own < kOfWarp; own += kLanes) {
      const int index = (thread / kLanes * kOfWarp) + own;
      const RowId row = row_of(index / kWords);
      Word word = 0;
      if (row.query < plan.queries) {
        const Key first = (key / 32 * 32) + (index % kWords * 32);
        word = visible_word(plan, row, summary_of(plan, row), first) >> (key % 32);
      }
      words[index / kWords][index % kWords] = word;
    }
  }
};

/// A warp's kRows by kColumns pairs. The rows are the owner's tokens, from `first_row` of the tile.
template <class T, Owner kOwner, int kRows, int kColumns, class StateAt>
class Pairs {
 public:
  using Values = Fragment<T, kRows, kColumns>;

  /// `state_at(number)` gives the RowState of one of the tile's queries.
  MASKWISE_DEVICE Pairs(const Call& call, Index batch, const Tile& tile, int first_row,
                        const StateAt& state_at)
      : call_(call),
        batch_(batch),
        tile_(tile),
        first_query_(kByQuery ? first_row + Values::first_row() : Values::first_column()),
        first_key_(kByQuery ? Values::first_column() : first_row + Values::first_row()),
        state_at_(state_at) {}

  /// Turns products into scores. With a softcap, `take_slope(row, column, slope)` gets its
  /// derivatives.
  template <bool kTakesListed, class TakeSlope>
  MASKWISE_DEVICE void score(Values& scores, const TakeSlope& take_slope) const {
    // Both passes must round a score alike, or a huge one would lose its weight.
    Values::for_each([&](int row, int column) {
      scores.at[row][column] = times(scores.at[row][column], call_.scale.as<T>());
    });
    if (tile_.is_only_scaled()) return;
    if (call_.caps) {
      Values::for_each([&](int row, int column) {
        T slope = 0;
        scores.at[row][column] = cap_score(call_, scores.at[row][column], slope);
        take_slope(row, column, slope);
      });
    }
    for_each_bias(call_.plan, tile_.is_biased(), [&](const Tensor& bias) {
      with_float_type(bias.dtype, [&]<class Stored>(Stored) {
        for_each_entry<Stored>(bias, [&](int row, int column, const Stored& entry) {
          scores.at[row][column] += convert<T>(entry);
        });
      });
    });
    if constexpr (kTakesListed) add_listed(scores);
    // One loop for both kinds would spill registers.
    if (call_.plan.slopes) {
      with_ranks([&](int row, int column, const RowState<T>& state, Key rank) {
        scores.at[row][column] += alibi_bias(state, rank);
      });
    } else if (call_.table) {
      const TableRow<T> table(call_.table, batch_, tile_.head);
      with_ranks([&](int row, int column, const RowState<T>& state, Key rank) {
        scores.at[row][column] += table.at(distance_of(rank, state.anchor));
      });
    }
  }

  /// Calls `use(row, column, is_visible)` for each pair.
  template <class Bits, class Use>
  MASKWISE_DEVICE void with_visibility(const Bits& bits, const Use& use) const {
    for_each([&](int row, int column, int query, int key) {
      // A lane's first key and a constant offset never add up past a word's end.
      const Word word =
          bits.words[first_query_ + query][(first_key_ / 32) + (key / 32)] >> (first_key_ % 32);
      use(row, column, (word & (Word{1} << (key % 32))) != 0);
    });
  }

  template <class Bits>
  MASKWISE_DEVICE void hide(const Bits& bits, Values& values, T hidden) const {
    with_visibility(bits, [&](int row, int column, bool is_visible) {
      values.at[row][column] = is_visible ? values.at[row][column] : hidden;
    });
  }

  /// Makes the dropped pairs' weights 0.
  MASKWISE_DEVICE void drop(Values& weights) const {
    with_dropout([&](int row, int column, const RowState<T>& /*state*/, bool is_kept) {
      weights.at[row][column] = is_kept ? weights.at[row][column] : 0;
    });
  }

  /// Turns products into weights, dropped ones 0, and the weights' gradients into the scores'.
  /// `take(gradients)` sees those if there is a bias; then they become the gradients of the scaled
  /// products.
  template <bool kTakesListed, class Bits, class Take>
  MASKWISE_DEVICE void differentiate(const Bits& bits, Values& weights, Values& gradients,
                                     const Take& take) const {
    Values slopes;  // Written and read only with a softcap.
    score<kTakesListed>(weights,
                        [&](int row, int column, T slope) { slopes.at[row][column] = slope; });
    const auto finish = [&](int row, int column, const RowState<T>& state, bool is_kept,
                            T keep_scale) {
      T& weight = weights.at[row][column];
      T& gradient = gradients.at[row][column];
      weight = weight_of(weight, state);
      gradient = weight * ((is_kept ? gradient * keep_scale : 0) - state.delta);
      weight = is_kept ? weight : 0;
    };
    if (call_.drops) {
      with_dropout([&](int row, int column, const RowState<T>& state, bool is_kept) {
        finish(row, column, state, is_kept, call_.keep_scale.as<T>());
      });
    } else {
      for_each_with([](int key) { return key; },
                    [&](int row, int column, const RowState<T>& state, int /*key*/) {
                      finish(row, column, state, true, 1);
                    });
    }
    if (tile_.is_partial()) {
      hide(bits, weights, kLeftOut<T>);
      hide(bits, gradients, kLeftOut<T>);
    }
    if (tile_.is_only_scaled()) return;
    take(gradients);
    if (call_.caps) {
      Values::for_each(
          [&](int row, int column) { gradients.at[row][column] *= slopes.at[row][column]; });
      if (tile_.is_partial()) hide(bits, gradients, kLeftOut<T>);
    }
  }

  /// Adds the values to the gradient of the call's bias, in any order.
  MASKWISE_DEVICE void add_to(const Tensor& sums, const Values& values) const {
    if (call_.table) {
      add_to_table({sums, batch_, tile_.head}, values);
      return;
    }
    for_each_entry<T>(sums, [&](int row, int column, T& entry) {
      if (values.at[row][column] != 0) atomic_add(&entry, values.at[row][column]);
    });
  }

  /// Calls `use(row, column, entry)` for the pairs inside an array that broadcasts to the scores.
  template <class Stored, class Use>
  MASKWISE_DEVICE void for_each_entry(const Tensor& array, const Use& use) const {
    MASKWISE_UNROLLED
    for (int row = 0; row < Values::kRows; ++row) {
      const RowId id = row_at(query_offset(row, 0));
      const Key key = tile_.key + first_key_ + key_offset(row, 0);
      std::byte* line =
          array.row(id.batch, id.head, afresh(id.query)).data + (key * afresh(array.strides[3]));
      const Index step = afresh(array.strides[kByQuery ? 3 : 2]);
      const Key queries_left = call_.plan.queries - static_cast<Key>(id.query);
      const Key keys_left = call_.plan.keys - key;
      // The branch also keeps all rows' loads from being under way at once, and spilling.
      if (queries_left <= 0 || keys_left <= 0) continue;
      const Key columns = kByQuery ? keys_left : queries_left;
      MASKWISE_UNROLLED
      for (int column = 0; column < Values::kColumns; ++column) {
        const int offset = Values::column_offset(column);
        if (offset < columns) use(row, column, *reinterpret_cast<Stored*>(line + (offset * step)));
      }
    }
  }

 private:
  static constexpr bool kByQuery = kOwner == Owner::kQueries;

  // From the lane's first query and key.
  static constexpr int query_offset(int row, int column) {
    return kByQuery ? Values::row_offset(row) : Values::column_offset(column);
  }
  static constexpr int key_offset(int row, int column) {
    return kByQuery ? Values::column_offset(column) : Values::row_offset(row);
  }

  template <class Use>
  static MASKWISE_DEVICE void for_each(const Use& use) {
    Values::for_each([&](int row, int column) {
      use(row, column, query_offset(row, column), key_offset(row, column));
    });
  }

  /// Calls `use(row, column, state, of_key(key))`, asking once for each query and each key.
  template <class OfKey, class Use>
  MASKWISE_DEVICE void for_each_with(const OfKey& of_key, const Use& use) const {
    const auto of = [&](auto is_query, int offset) {
      if constexpr (decltype(is_query)::value) {
        return state_at_(first_query_ + offset);
      } else {
        return of_key(offset);
      }
    };
    constexpr std::bool_constant<kByQuery> kOfRow;
    decltype(of(kOfRow, 0)) of_rows[Values::kRows];
    MASKWISE_UNROLLED
    for (int row = 0; row < Values::kRows; ++row)
      of_rows[row] = of(kOfRow, Values::row_offset(row));
    MASKWISE_UNROLLED
    for (int column = 0; column < Values::kColumns; ++column) {
      const auto of_column = of(std::bool_constant<!kByQuery>{}, Values::column_offset(column));
      MASKWISE_UNROLLED
      for (int row = 0; row < Values::kRows; ++row) {
        if constexpr (kByQuery) {
          use(row, column, of_rows[row], of_column);
        } else {
          use(row, column, of_column, of_rows[row]);
        }
      }
    }
  }

  /// Calls `use(row, column, state, is_kept)` for each pair.
  template <class Use>
  MASKWISE_DEVICE void with_dropout(const Use& use) const {
    for_each_with([&](int key) { return hash_of_key(call_.plan, tile_.key + first_key_ + key); },
                  [&](int row, int column, const RowState<T>& state, std::uint32_t hash) {
                    use(row, column, state, is_kept(call_, state.hash, hash));
                  });
  }

  /// Calls `use(row, column, state, rank)` for each pair.
  template <class Use>
  MASKWISE_DEVICE void with_ranks(const Use& use) const {
    for_each_with(
        [&](int key) { return rank_of(call_.plan, batch_, tile_.key + first_key_ + key); }, use);
  }

  /// Most pairs of a long row share the two ends, so the warp adds those up first.
  MASKWISE_DEVICE void add_to_table(const TableRow<T>& sums, const Values& values) const {
    T before = 0;
    T after = 0;
    with_ranks([&](int row, int column, const RowState<T>& state, Key rank) {
      const Key distance = distance_of(rank, state.anchor);
      const T value = values.at[row][column];
      before += distance <= -sums.reach ? value : 0;
      after += distance >= sums.reach ? value : 0;
      if (value != 0 && distance > -sums.reach && distance < sums.reach)
        atomic_add(sums.middle + distance, value);
    });
    before = sum_of_lanes(before);
    after = sum_of_lanes(after);
    if (lane_index() > 0) return;
    atomic_add(sums.middle - sums.reach, before);
    atomic_add(sums.middle + sums.reach, after);
  }

  /// Heads are packed only where a warp has 16 queries.
  MASKWISE_DEVICE RowId row_at(int query) const {
    const RowId row{batch_, tile_.head, tile_.query + first_query_ + query};
    return kByQuery && kRows == 16 ? unpacked(call_, row) : row;
  }

  MASKWISE_DEVICE void add_listed(Values& scores) const {
    for (const Listed& bias : call_.plan.listed_biases) {
      for_each([&](int row, int column, int query, int key) {
        RowId id = row_at(query);
        id.query = smaller<Index>(id.query, call_.plan.queries - 1);
        scores.at[row][column] += listed_bias<T>(bias, id, tile_.key + first_key_ + key);
      });
    }
  }

  const Call& call_;
  Index batch_;
  const Tile& tile_;
  int first_query_;
  int first_key_;
  StateAt state_at_;
};

/// The pairs that a Fragment holds the values of.
template <Owner kOwner, class T, int kRows, int kColumns, class StateAt>
MASKWISE_DEVICE auto pairs_of(const Fragment<T, kRows, kColumns>& /*values*/, const Call& call,
                              Index batch, const Tile& tile, int first_row,
                              const StateAt& state_at) {
  return Pairs<T, kOwner, kRows, kColumns, StateAt>(call, batch, tile, first_row, state_at);
}

}  // namespace maskwise::detail::gpu
