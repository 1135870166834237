// Products by plain multiply-adds, for any dtype, strides and head size. A head is taken 64
// features at a time, and sums of whole heads are kept in global memory.
#pragma once

#include "cuda/kernels/pairs.h"

namespace maskwise::detail::gpu {

inline constexpr int kPlainThreads = 128;
inline constexpr int kPlainTile = 64;

/// Some tokens of one head of a tensor, from `first` on.
struct Tokens {
  const Tensor& tensor;
  Index batch;
  Index head;
  Key first;
  const Call* packing = nullptr;  // For a forward pass's queries, which may span several heads.

  MASKWISE_DEVICE RowId id(int token) const {
    const RowId row{batch, head, first + token};
    return packing != nullptr ? unpacked(*packing, row) : row;
  }
  MASKWISE_DEVICE bool has(int token) const { return id(token).query < tensor.shape[2]; }
  MASKWISE_DEVICE Row operator[](int token) const {
    const RowId row = id(token);
    return tensor.row(row.batch, row.head, row.query);
  }
  MASKWISE_DEVICE int features() const { return static_cast<int>(tensor.shape[3]); }
};

/// All of a block's shared memory. A warp has 16 rows of each result.
template <class T>
class PlainTiles {
 public:
  using Values = Fragment<T, 16, kPlainTile>;

  RowState<T> states[kPlainTile];
  TileBits<kPlainTile, kPlainTile> bits;

  static MASKWISE_DEVICE int first_row() { return warp_index() * 16; }

  template <Owner kOwner>
  MASKWISE_DEVICE auto pairs(const Call& call, Index batch, const Tile& tile) const {
    return pairs_of<kOwner>(Values{}, call, batch, tile, first_row(),
                            [this](int row) { return states[row]; });
  }

  /// The dot product of each of the first tokens with each of the second. It begins with a barrier,
  /// even if there are no features.
  MASKWISE_DEVICE Values dots(const Tokens& rows, const Tokens& columns) {
    Values sums{};
    sync_block();
    for (int feature = 0; feature < rows.features(); feature += kPlainTile) {
      load<false>(rows, feature, left_);
      load<false>(columns, feature, right_);
      sync_block();
      const Values part = multiply<false>(smaller(rows.features() - feature, int{kPlainTile}));
      Values::for_each([&](int row, int column) { sums.at[row][column] += part.at[row][column]; });
      sync_block();
    }
    return sums;
  }

  /// sums = sums * shrink[row] + factor * (weights visitors), leaving out the terms of kLeftOut.
  MASKWISE_DEVICE void add_product(const Tokens& sums, const T (&shrink)[2], T factor,
                                   const Values& weights, const Tokens& visitors) {
    Values::for_each([&](int row, int column) {
      left_[own_row(row)][Values::first_column() + Values::column_offset(column)] =
          weights.at[row][column];
    });
    for (int feature = 0; feature < visitors.features(); feature += kPlainTile) {
      load<true>(visitors, feature, right_);
      sync_block();
      const Values part = multiply<true>(kPlainTile);
      for_each_own(sums, feature, [&](int row, int column, int at) {
        T& sum = sums[own_row(row)].template at<T>(at);
        sum = (sum * shrink[row]) + (factor * part.at[row][column]);
      });
      sync_block();
    }
  }

  /// Calls `use(row, column, feature)` for the lane's entries among 64 features of the tokens.
  template <class Use>
  static MASKWISE_DEVICE void for_each_own(const Tokens& tokens, int first_feature,
                                           const Use& use) {
    Values::for_each([&](int row, int column) {
      const int feature = first_feature + Values::first_column() + Values::column_offset(column);
      if (tokens.has(own_row(row)) && feature < tokens.features()) use(row, column, feature);
    });
  }

  static MASKWISE_DEVICE int own_row(int row) {
    return first_row() + Values::first_row() + Values::row_offset(row);
  }

 private:
  static constexpr int kAtOnce = kCopyBytes / sizeof(T);
  struct alignas(kCopyBytes) Neighbours {
    T at[kAtOnce];
  };
  // The padding puts neighbouring rows on different banks.
  using Square = T[kPlainTile][kPlainTile + kAtOnce];

  template <bool kTransposed>
  static MASKWISE_DEVICE void load(const Tokens& tokens, int first_feature, Square& to) {
    const int column = thread_index() % kPlainTile;
    with_stored_type<T>(tokens.tensor, [&]<class Stored>(Stored) {
      MASKWISE_UNROLLED_BY(8)
      for (int token = thread_index() / kPlainTile; token < kPlainTile;
           token += kPlainThreads / kPlainTile) {
        const bool is_inside = tokens.has(token) && first_feature + column < tokens.features();
        (kTransposed ? to[column][token] : to[token][column]) =
            is_inside ? convert<T>(tokens[token].template at<Stored>(first_feature + column)) : 0;
      }
    });
  }

  /// left right^T, over `depth` columns.
  template <bool kGuarded>
  MASKWISE_DEVICE Values multiply(int depth) const {
    Values sums{};
    MASKWISE_UNROLLED_BY(1)
    for (int first = 0; first < depth; first += kAtOnce) {
      Values::for_each([&](int row, int column) {
        const auto a = *reinterpret_cast<const Neighbours*>(&left_[own_row(row)][first]);
        const auto b = *reinterpret_cast<const Neighbours*>(
            &right_[Values::first_column() + Values::column_offset(column)][first]);
        MASKWISE_UNROLLED
        for (int k = 0; k < kAtOnce; ++k) {
          if (!kGuarded || a.at[k] != 0 || !std::signbit(a.at[k]))
            sums.at[row][column] += a.at[k] * b.at[k];
        }
      });
    }
    return sums;
  }

  alignas(kCopyBytes) Square left_;
  alignas(kCopyBytes) Square right_;
};

}  // namespace maskwise::detail::gpu
