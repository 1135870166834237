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

  /// A barrier must follow. Rows for which `is_wanted` is false see nothing.
  template <int kThreads, class IsWanted>
  MASKWISE_DEVICE void fill(const PlanView& plan, Index batch, const Tile& tile,
                            const IsWanted& is_wanted) {
    MASKWISE_UNROLLED_BY(1)
    for (int index = thread_index_afresh(); index < kQueries * kWords; index += kThreads) {
      const int query = index / kWords;
      const RowId row{batch, tile.head, tile.query + query};
      Word word = 0;
      if (row.query < plan.queries && is_wanted(query)) {
        const Key first = (tile.key / 32 * 32) + (index % kWords * 32);
        word = visible_word(plan, row, summary_of(plan, row), first) >> (tile.key % 32);
      }
      words[query][index % kWords] = word;
    }
  }
};

/// A warp's kRows by kColumns pairs. The rows are the owner's tokens, from `first_row` of the tile.
template <class T, Owner kOwner, int kRows, int kColumns>
class Pairs {
 public:
  using Values = Fragment<T, kRows, kColumns>;

  /// `states` are those of the tile's queries.
  MASKWISE_DEVICE Pairs(const Call& call, Index batch, const Tile& tile, int first_row,
                        const RowState<T>* states)
      : call_(call),
        batch_(batch),
        tile_(tile),
        first_query_(kByQuery ? first_row + Values::first_row() : Values::first_column()),
        first_key_(kByQuery ? Values::first_column() : first_row + Values::first_row()),
        states_(states + first_query_) {}

  /// Turns products into scores. With a softcap, `take_slope(row, column, slope)` gets its
  /// derivatives.
  template <bool kTakesListed, class TakeSlope>
  MASKWISE_DEVICE void score(Values& scores, const TakeSlope& take_slope) const {
    const auto scale = static_cast<T>(call_.scale);
    Values::for_each([&](int row, int column) { scores.at[row][column] *= scale; });
    if (call_.softcap > 0) {
      const auto cap = static_cast<T>(call_.softcap);
      const T inverse = 1 / cap;
      Values::for_each([&](int row, int column) {
        T slope = 0;
        scores.at[row][column] = cap_score(scores.at[row][column], cap, inverse, slope);
        take_slope(row, column, slope);
      });
    }
    for_each_bias(call_.plan, tile_.is_biased, [&](const Tensor& bias) {
      with_float_type(bias.dtype, [&]<class Stored>(Stored) {
        for_each_entry<Stored>(bias, [&](int row, int column, const Stored& entry) {
          scores.at[row][column] += convert<T>(entry);
        });
      });
    });
    if constexpr (kTakesListed) add_listed(scores);
    if (call_.plan.slopes) {
      for_each([&](int row, int column, int query, int key) {
        const RowState<T>& state = states_[query];
        const auto first_distance = static_cast<T>(state.anchor - (tile_.key + first_key_));
        scores.at[row][column] -= state.slope * std::abs(first_distance - static_cast<T>(key));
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

  /// Calls `use(row, column, is_kept)` for each pair.
  template <class Use>
  MASKWISE_DEVICE void with_dropout(const Use& use) const {
    for_each_by_key([&](int key) { return hash_of_key(call_.plan, tile_.key + first_key_ + key); },
                    [&](int row, int column, int query, std::uint32_t hash) {
                      use(row, column, is_kept(call_, states_[query].hash, hash));
                    });
  }

  /// Turns products into weights, dropped ones 0, and the weights' gradients into the scores'.
  /// `take(gradients)` sees those; then they become the gradients of the scaled products.
  template <bool kTakesListed, class Bits, class Take>
  MASKWISE_DEVICE void differentiate(const Bits& bits, Values& weights, Values& gradients,
                                     const Take& take) const {
    Values slopes{};
    score<kTakesListed>(weights,
                        [&](int row, int column, T slope) { slopes.at[row][column] = slope; });
    for_each([&](int row, int column, int query, int /*key*/) {
      T& weight = weights.at[row][column];
      weight = exp_of(weight - states_[query].largest) * states_[query].inverse;
    });
    const auto finish = [&](int row, int column, bool is_kept, T keep_scale) {
      T& weight = weights.at[row][column];
      T& gradient = gradients.at[row][column];
      gradient = weight *
                 ((is_kept ? gradient * keep_scale : 0) - states_[query_offset(row, column)].delta);
      weight = is_kept ? weight : 0;
    };
    if (call_.drops) {
      const auto keep_scale = static_cast<T>(call_.keep_scale);
      with_dropout(
          [&](int row, int column, bool is_kept) { finish(row, column, is_kept, keep_scale); });
    } else {
      Values::for_each([&](int row, int column) { finish(row, column, true, 1); });
    }
    if (tile_.is_partial) {
      hide(bits, weights, kLeftOut<T>);
      hide(bits, gradients, kLeftOut<T>);
    }
    take(gradients);
    if (call_.softcap > 0) {
      Values::for_each(
          [&](int row, int column) { gradients.at[row][column] *= slopes.at[row][column]; });
      if (tile_.is_partial) hide(bits, gradients, kLeftOut<T>);
    }
  }

  /// Adds the values to an array of T that broadcasts to the scores, in any order.
  MASKWISE_DEVICE void add_to(const Tensor& sums, const Values& values) const {
    for_each_entry<T>(sums, [&](int row, int column, T& entry) {
      if (values.at[row][column] != 0) atomic_add(&entry, values.at[row][column]);
    });
  }

  /// Calls `use(row, column, entry)` for the pairs inside an array that broadcasts to the scores.
  template <class Stored, class Use>
  MASKWISE_DEVICE void for_each_entry(const Tensor& array, const Use& use) const {
    const Key query = tile_.query + first_query_;
    const Key key = tile_.key + first_key_;
    std::byte* first = array.row(batch_, tile_.head, query).data + (key * array.strides[3]);
    const Index rows_left = kByQuery ? call_.plan.queries - query : call_.plan.keys - key;
    const Index columns_left = kByQuery ? call_.plan.keys - key : call_.plan.queries - query;
    // One row at a time: with all loads and addresses at once, the registers would not suffice.
    MASKWISE_UNROLLED
    for (int row = 0; row < Values::kRows; ++row) {
      sync_warp();
      const Index step = afresh(array.strides[kByQuery ? 3 : 2]);
      std::byte* line = first + (Values::row_offset(row) * afresh(array.strides[kByQuery ? 2 : 3]));
      const bool is_inside = Values::row_offset(row) < rows_left;
      const auto columns = static_cast<Key>(is_inside ? columns_left : 0);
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

  /// Calls `use(row, column, query, of_key(key))`, and `of_key` once for each key.
  template <class OfKey, class Use>
  static MASKWISE_DEVICE void for_each_by_key(const OfKey& of_key, const Use& use) {
    MASKWISE_UNROLLED
    for (int key = 0; key < (kByQuery ? Values::kColumns : Values::kRows); ++key) {
      const auto shared = of_key(key_offset(key, key));
      MASKWISE_UNROLLED
      for (int query = 0; query < (kByQuery ? Values::kRows : Values::kColumns); ++query) {
        use(kByQuery ? query : key, kByQuery ? key : query, query_offset(query, query), shared);
      }
    }
  }

  MASKWISE_DEVICE void add_listed(Values& scores) const {
    for (const Listed& bias : call_.plan.listed_biases) {
      for_each([&](int row, int column, int query, int key) {
        const RowId id{batch_, tile_.head,
                       smaller(tile_.query + first_query_ + query, call_.plan.queries - 1)};
        scores.at[row][column] += listed_bias<T>(bias, id, tile_.key + first_key_ + key);
      });
    }
  }

  const Call& call_;
  Index batch_;
  const Tile& tile_;
  int first_query_;
  int first_key_;
  const RowState<T>* states_;
};

}  // namespace maskwise::detail::gpu
