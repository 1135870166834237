// Keeps the hidden pairs of a tile out of its results.
#pragma once

#include "cpu/kernels/product.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// In the matrices here, row r is key `tile.keys.begin + r` and column l is lane
/// `tile.lanes.begin + l`.
template <class T, Index kMostKeys>
class Visibility {
  using V = Vec<T>;

 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only the bits in use are written.
  Visibility(const Block& block, const Tile& tile)
      : keys_(tile.keys.size()),
        lanes_(tile.lanes.size()),
        partial_{tile.partial.begin - tile.keys.begin, tile.partial.end - tile.keys.begin} {
    if (!partial_.empty()) block.mark_visible(tile, bits_);
  }

  void hide(Matrix<T> pairs, T replacement) const {
    for (Index first = 0; first < partial_.size(); first += kWordBits) {
      const Index count = std::min(kWordBits, partial_.size() - first);
      for (Index lane = 0; lane < lanes_; lane += V::kLanes) {
        // Going down from the last key brings each key's bit to the sign in turn.
        Words words = V::load_words(word_of(first, lane))
                      << static_cast<unsigned>(kWordBits - count);
        for (Index key = count - 1; key >= 0; --key, words = words << 1U) {
          T* entry = pairs[partial_.begin + first + key] + lane;
          select(V::greater(Words(0U), words), V::load(entry), V(replacement)).store(entry);
        }
      }
    }
  }

  /// sums[feature][lane] += rows[key][feature] * weights[key][lane], over the visible pairs.
  void sum_over_keys(Matrix<T> rows, Index features, Matrix<T> weights, Matrix<T> sums,
                     const T* rescale) const {
    const Product<T> product{rows,
                             weights,
                             sums,
                             features,
                             lanes_,
                             keys_,
                             rescale != nullptr ? Old::kRescaled : Old::kKept,
                             rescale};
    if (partial_.empty() || is_finite(rows.from(partial_.begin), partial_.size(), features)) {
      multiply<Left::kTransposed>(product);
      return;
    }
    multiply_guarded<Left::kTransposed>(product, [&](Index, Index key, Index lane) {
      return V::greater(Words(0U), partial_.contains(key)
                                       ? V::load_words(word_of(key - partial_.begin, lane))
                                             << shift_of(key)
                                       : Words(~0U));
    });
  }

  /// sums[key][feature] += weights[key][lane] * rows[lane][feature], over the visible pairs.
  void sum_over_lanes(Matrix<T> weights, Matrix<T> rows, Index features, bool rows_are_finite,
                      Matrix<T> sums) const {
    const Product<T> product{weights, rows,      sums, keys_, round_up(features, V::kLanes),
                             lanes_,  Old::kKept};
    if (rows_are_finite) {
      multiply<Left::kAsIs>(product);
      return;
    }
    multiply_guarded<Left::kAsIs>(product, [&](Index key, Index lane, Index) {
      return V::greater(Words(0U), Words(partial_.contains(key)
                                             ? *word_of(key - partial_.begin, lane) << shift_of(key)
                                             : ~0U));
    });
  }

 private:
  const Word* word_of(Index bit, Index lane) const {
    return bits_ + (bit / kWordBits * kMaxTileLanes) + lane;
  }

  /// The shift that brings a key's bit to the sign.
  unsigned shift_of(Index key) const {
    return static_cast<unsigned>(kWordBits - 1 - ((key - partial_.begin) % kWordBits));
  }

  Index keys_;
  Index lanes_;
  Range partial_;
  alignas(64) Word bits_[divide_up(kMostKeys, kWordBits) * kMaxTileLanes];
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
