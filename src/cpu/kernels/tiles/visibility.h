// Keeps the hidden pairs of a tile out of its results.
#pragma once

#include "cpu/kernels/common/product.h"
#include "cpu/kernels/tiles/tile_bits.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Loading these leaves the arithmetic units free, which shifting would not.
inline constexpr auto kSingleBits = [] {
  std::array<Word, kWordBits> bits{};
  for (unsigned bit = 0; bit < bits.size(); ++bit) bits[bit] = Word{1} << bit;
  return bits;
}();

/// In the matrices here, row r is key `tile.keys.begin + r` and column l is lane
/// `tile.lanes.begin + l`.
template <class T>
class Visibility {
  using V = Vec<T>;

 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only the bits in use are written.
  Visibility(TileBits& source, const Tile& tile)
      : tile_(tile),
        lanes_(tile.lanes.size()),
        partial_{tile.partial.begin - tile.keys.begin, tile.partial.end - tile.keys.begin} {
    if (!partial_.empty()) source.mark(tile, {bits_, kMaxTileLanes});
  }

  const Tile& tile() const { return tile_; }

  /// Replaces the hidden pairs of each matrix.
  template <class... Matrices>
  void hide(T replacement, Matrices... pairs) const {
    const Range partial = partial_;
    const Index lanes = lanes_;
    for (Index first = 0; first < partial.size(); first += kWordBits) {
      const Index count = std::min(kWordBits, partial.size() - first);
      for (Index lane = 0; lane < lanes; lane += V::kLanes) {
        const Words words = V::load_words(word_of(first, lane));
        MASKWISE_UNROLL_TWICE
        for (Index key = 0; key < count; ++key) {
          const auto hidden = V::disjoint(words, Words(kSingleBits[key]));
          (V(replacement).store_where(hidden, pairs[partial.begin + first + key] + lane), ...);
        }
      }
    }
  }

  /// c[feature][lane] += a[key][feature] * b[key][lane], over the visible pairs.
  void sum_over_keys(const Product<T>& product) const {
    multiply_guarded<Left::kTransposed>(product, [&](Index, Index key, Index lane) {
      return V::greater(Words(0U), partial_.contains(key)
                                       ? V::load_words(word_of(key - partial_.begin, lane))
                                             << shift_of(key)
                                       : Words(~0U));
    });
  }

  /// c[key][feature] += a[key][lane] * b[lane][feature], over the visible pairs.
  void sum_over_lanes(const Product<T>& product) const {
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

  const Tile& tile_;
  Index lanes_;
  Range partial_;
  alignas(64) Word bits_[divide_up(kMaxTileKeys, kWordBits) * kMaxTileLanes];
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
