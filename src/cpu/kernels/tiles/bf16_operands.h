// The arithmetic that multiplies bfloat16 numbers as they are, and sums in float. operands.h
// describes its interface.
//
// A pair is two neighbours along the axis that a product sums over. Weights are rounded to
// bfloat16, as on a GPU; factors are applied in float. In sums over keys or lanes, an infinity or a
// NaN could meet a hidden pair's weight of 0. So it counts as 0 there, and a second product adds it
// to the visible pairs alone.
#pragma once

#include "cpu/kernels/common/bf16_units.h"
#include "cpu/kernels/tiles/operands.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// The floats of a padded row of so many bfloat16 numbers.
constexpr Index paired(Index size) { return padded(divide_up(size, 2)); }

/// Copies a bfloat16 row, and pads it with zeros.
MASKWISE_INLINE void load_pairs(const Row& row, float* to) {
  constexpr Index kLine = 32;
  auto* bytes = reinterpret_cast<std::byte*>(to);
  const Index whole = row.stride == 2 ? row.size & -kLine : 0;
  for (Index index = 0; index < whole; index += kLine)
    std::memcpy(bytes + (2 * index), row.data + (2 * index), 2 * kLine);
  if (whole == row.size) return;
  std::memset(bytes + (2 * ((row.size - 1) & -kLine)), 0, 2 * kLine);
  if (row.stride == 2) {
    std::memcpy(bytes + (2 * whole), row.data + (2 * whole), 2 * (row.size - whole));
    return;
  }
  for (Index index = 0; index < row.size; ++index)
    std::memcpy(bytes + (2 * index), row.data + (index * row.stride), 2);
}

MASKWISE_INLINE auto finite_lanes(Vec<float> x) {
  return at_least(x * Vec<float>(0), Vec<float>(0));
}

MASKWISE_INLINE Vec<float> load_halves(const float* pairs, Index first) {
  BFloat16 halves[Vec<float>::kLanes];
  std::memcpy(halves, pairs + (first / 2), sizeof(halves));
  return Vec<float>::load(halves);
}

/// From rows that pair neighbouring features, makes half as many that pair neighbouring rows.
/// Returns false if it has put 0 for an infinity or a NaN.
inline bool pair_rows(Matrix<float> from, Index rows, Index size, Matrix<float> to) {
  using V = Vec<float>;
  V spoilt(0);
  for (Index row = 0; row < rows; row += 2) {
    for (Index first = 0; first < padded(size); first += V::kLanes) {
      const V a = load_halves(from[row], first);
      const V b = row + 1 < rows ? load_halves(from[row + 1], first) : V(0);
      spoilt = spoilt + fma(a, V(0), b * V(0));
      pair_lanes(select(finite_lanes(a), a, V(0)), select(finite_lanes(b), b, V(0)))
          .store(to[row / 2] + first);
    }
  }
  return bits_of(differs(spoilt, V(0))) == 0;
}

/// Writes the infinities and NaNs of `load(row, first)`, and 0 for all else.
template <class Load>
void keep_nonfinite(const Load& load, Index rows, Index size, Matrix<float> to) {
  using V = Vec<float>;
  for (Index row = 0; row < rows; ++row) {
    for (Index first = 0; first < padded(size); first += V::kLanes) {
      const V values = load(row, first);
      select(finite_lanes(values), V(0), values).store(to[row] + first);
    }
  }
}

struct Paired {
  using Sum = float;
  using V = Vec<float>;

  Bf16Multiplier multiplier;

  template <Index kPanel>
  class Lanes {
   public:
    /// For `dot` alone.
    Lanes(Paired arithmetic, const Site& site, const Tensor& tensor, float factor)
        : Lanes(arithmetic, site, tensor) {
      std::fill_n(factors_, site.block.lanes(), factor);
      panels_.read([&](Index lane) { return load_strip(tensor, lane); });
    }

    Lanes(Paired arithmetic, const Site& site, const ScaledRows<float>& scaled)
        : Lanes(arithmetic, site, scaled.tensor) {
      const Index lanes = site.block.lanes();
      rows_ = take_rows<float>(site.scratch, (lanes / 2) + kTileSide, size_);
      clear(rows_[lanes / 2], (multiplier_.depth_step - 1) * rows_.stride);
      panels_.read([&](Index lane) {
        pair_rows(load_strip(scaled.tensor, lane), kStripRows, size_, rows_.from(lane / 2));
        return strip_;
      });
      for (Index lane = 0; lane < lanes; lane += V::kLanes) {
        const V factors = V::load(scaled.factors + lane);
        select(finite_lanes(factors), factors, V(0)).store(factors_ + lane);
      }
      weights_ = take_rows<float>(site.scratch, padded(site.most_keys), kMaxTileLanes / 2);
      if (is_finite(scaled.rows, lanes, padded(size_))) return;
      nonfinite_ = take_rows<float>(site.scratch, lanes, size_);
      keep_nonfinite([&](Index lane, Index first) { return V::load(scaled.rows[lane] + first); },
                     lanes, size_, nonfinite_);
    }

    Matrix<float> at(Index lane) const { return panels_.at(lane); }
    const float* factors(Index lane) const { return factors_ + lane; }

    void add_weighted(const Visibility<float>& visibility, Matrix<float> weights,
                      Matrix<float> sums) const {
      const Tile& tile = visibility.tile();
      const Index depth = multiplier_.depth_for(tile.lanes.size());
      const Index keys = tile.keys.size();
      const Index features = round_up(size_, V::kLanes);
      pair_weights(tile, weights, depth);
      multiplier_.multiply({weights_, rows_.from(tile.lanes.begin / 2), sums, keys, features, depth,
                            Old::kKept, site_.lookahead});
      if (nonfinite_.data == nullptr) return;
      visibility.sum_over_lanes({weights, nonfinite_.from(tile.lanes.begin), sums, keys, features,
                                 tile.lanes.size(), Old::kKept, site_.lookahead});
    }

   private:
    Lanes(Paired arithmetic, const Site& site, const Tensor& tensor)
        : multiplier_(arithmetic.multiplier),
          site_(site),
          size_(tensor.shape[3]),
          panels_(site.scratch, site.block.lanes(), paired(size_)),
          strip_(take_rows<float>(site.scratch, kStripRows, paired(size_))),
          factors_(site.scratch.take<float>(site.block.lanes())) {}

    Matrix<float> load_strip(const Tensor& tensor, Index first) const {
      for (Index row = 0; row < kStripRows; ++row) {
        const Lane& lane = site_.block.lane(first + row);
        if (lane.sees_keys()) {
          load_pairs(tensor.row(site_.block.batch(), lane.head, lane.query), strip_[row]);
        } else {
          clear(strip_[row], paired(size_));
        }
      }
      return strip_;
    }

    void pair_weights(const Tile& tile, Matrix<float> weights, Index depth) const {
      const Index keys = tile.keys.size();
      const Matrix<float> to = weights_;
      for (Index lane = 0; lane < 2 * depth; lane += 2 * V::kLanes) {
        const Index left = tile.lanes.size() - lane;
        const float* factors = factors_ + tile.lanes.begin + lane;
        const V first = left > 0 ? V::load(factors) : V(0);
        const V second = left > V::kLanes ? V::load(factors + V::kLanes) : V(0);
        for (Index key = 0; key < keys; ++key) {
          const float* from = weights[key] + lane;
          pair_neighbours(left > 0 ? V::load(from) * first : V(0),
                          left > V::kLanes ? V::load(from + V::kLanes) * second : V(0))
              .store(to[key] + (lane / 2));
        }
      }
    }

    Bf16Multiplier multiplier_;
    const Site& site_;
    Index size_;
    Panels<float, kPanel> panels_;
    Matrix<float> strip_;
    float* factors_;
    Matrix<float> rows_{};  // One for each two lanes.
    Matrix<float> weights_{};
    Matrix<float> nonfinite_{};
  };

  class Keys {
   public:
    // A tile may start at any key, and a product reads up to kTileSide rows or pairs past its end.
    Keys(Paired arithmetic, const Site& site, const Tensor& tensor, Uses uses)
        : multiplier_(arithmetic.multiplier),
          site_(site),
          first_(tensor.row(site.block.batch(), site.block.key_head(), 0)),
          key_stride_(tensor.strides[2]),
          rows_(take_rows<float>(site.scratch, site.most_keys + kTileSide, paired(first_.size))) {
      if (!uses.sums) return;
      const Index pairs = paired(site.most_keys);
      paired_rows_ = take_rows<float>(site.scratch, pairs, first_.size);
      columns_ = take_rows<float>(site.scratch, padded(first_.size), pairs + kTileSide);
      if (multiplier_.depth_step > 1) clear(columns_.data, padded(first_.size) * columns_.stride);
      weights_ = take_rows<float>(site.scratch, pairs + kTileSide, kMaxTileLanes);
      nonfinite_ = take_rows<float>(site.scratch, site.most_keys, first_.size);
    }

    void load(Range keys) {
      keys_ = keys;
      Row row = first_;
      row.data += keys.begin * key_stride_;
      for (Index key = 0; key < keys.size(); ++key, row.data += key_stride_)
        load_pairs(row, rows_[key]);
      if (columns_.data == nullptr) return;
      const Index pairs = divide_up(keys.size(), 2);
      are_finite_ = pair_rows(rows_, keys.size(), row.size, paired_rows_);
      clear(paired_rows_[pairs], (round_up(pairs, V::kLanes) - pairs) * paired_rows_.stride);
      transpose(paired_rows_, pairs, row.size, columns_);
      if (are_finite_) return;
      keep_nonfinite([&](Index key, Index first) { return load_halves(rows_[key], first); },
                     keys.size(), row.size, nonfinite_);
    }

    template <Index kPanel>
    void dot(const Tile& tile, const Lanes<kPanel>& lanes, Matrix<float> products) const {
      multiply_features<float>(
          {rows_.from(tile.keys.begin - keys_.begin), lanes.at(tile.lanes.begin), products,
           tile.keys.size(), tile.lanes.size(), multiplier_.depth_for(first_.size), Old::kDropped,
           site_.lookahead, nullptr, lanes.factors(tile.lanes.begin)},
          multiplier_.multiply);
    }

    template <Index kPanel>
    void add_weighted(const Visibility<float>& visibility, Matrix<float> weights,
                      Panels<float, kPanel>& sums, const float* rescale) const {
      const Tile& tile = visibility.tile();
      const Index skipped = tile.keys.begin - keys_.begin;
      const Index depth = multiplier_.depth_for((skipped % 2) + tile.keys.size());
      const Matrix<float> to = sums.at(tile.lanes.begin);
      pair_weights(tile, weights, skipped % 2, depth);
      multiplier_.multiply({columns_.from(0, skipped / 2), weights_, to, first_.size,
                            tile.lanes.size(), depth, start_adding(sums, tile, rescale),
                            site_.lookahead, rescale});
      if (are_finite_) return;
      visibility.sum_over_keys({nonfinite_.from(skipped), weights, to, first_.size,
                                tile.lanes.size(), tile.keys.size(), Old::kKept, site_.lookahead});
    }

   private:
    /// The first `blanks` keys, and those after the tile's, have weight 0.
    void pair_weights(const Tile& tile, Matrix<float> weights, Index blanks, Index depth) const {
      alignas(64) static constexpr float kZeros[kMaxTileLanes] = {};
      const Index keys = tile.keys.size();
      const Index lanes = tile.lanes.size();
      const Matrix<float> to = weights_;
      const auto row_of = [&](Index key) { return key >= 0 && key < keys ? weights[key] : kZeros; };
      for (Index pair = 0; pair < depth; ++pair) {
        const float* first = row_of((2 * pair) - blanks);
        const float* second = row_of((2 * pair) + 1 - blanks);
        for (Index lane = 0; lane < lanes; lane += V::kLanes)
          pair_lanes(V::load(first + lane), V::load(second + lane)).store(to[pair] + lane);
      }
    }

    Bf16Multiplier multiplier_;
    const Site& site_;
    Row first_;
    Index key_stride_;
    Matrix<float> rows_;
    Matrix<float> paired_rows_{};
    Matrix<float> columns_{};  // The transpose of `paired_rows_`. It never holds a NaN.
    Matrix<float> weights_{};
    Matrix<float> nonfinite_{};
    Range keys_;
    bool are_finite_ = true;
  };
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
