// The arithmetic that multiplies in the sum type. operands.h describes its interface.
#pragma once

#include "cpu/kernels/tiles/operands.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

template <class T>
struct Plain {
  using Sum = T;

  template <Index kPanel>
  class Lanes {
   public:
    /// For `dot` alone.
    Lanes(Plain /*arithmetic*/, const Site& site, const Tensor& tensor, T factor)
        : site_(site), size_(tensor.shape[3]), panels_(site.scratch, site.block.lanes(), size_) {
      const Matrix<T> strip = take_rows<T>(site.scratch, kStripRows, size_);
      panels_.read([&](Index lane) {
        return load_lanes(site.block, {lane, lane + kStripRows}, tensor, factor, strip);
      });
    }

    Lanes(Plain /*arithmetic*/, const Site& site, const ScaledRows<T>& scaled)
        : site_(site),
          size_(scaled.tensor.shape[3]),
          panels_(site.scratch, site.block.lanes(), size_),
          rows_(scaled.rows),
          are_finite_(is_finite(rows_, site.block.lanes(), padded(size_))) {
      panels_.read([&](Index lane) { return rows_.from(lane); });
    }

    Matrix<T> at(Index lane) const { return panels_.at(lane); }

    void add_weighted(const Visibility<T>& visibility, Matrix<T> weights, Matrix<T> sums) const {
      const Tile& tile = visibility.tile();
      const Product<T> product{weights,
                               rows_.from(tile.lanes.begin),
                               sums,
                               tile.keys.size(),
                               round_up(size_, Vec<T>::kLanes),
                               tile.lanes.size(),
                               Old::kKept,
                               site_.lookahead};
      are_finite_ ? multiply<Left::kAsIs>(product) : visibility.sum_over_lanes(product);
    }

   private:
    const Site& site_;
    Index size_;
    Panels<T, kPanel> panels_;
    Matrix<T> rows_{};
    bool are_finite_ = true;
  };

  /// Reads the rows in place if they are of the sum type and spread over the caches.
  class Keys {
   public:
    // Rows whose stride is a large power of two fall on few sets of the L1 cache. A sum goes down
    // the columns and keeps a line of every row there, so it suffers from smaller strides too.
    Keys(Plain /*arithmetic*/, const Site& site, const Tensor& tensor, Uses uses)
        : site_(site),
          first_(tensor.row(site.block.batch(), site.block.key_head(), 0)),
          key_stride_(tensor.strides[2]),
          in_place_(tensor.dtype == sum_type(tensor.dtype) && first_.stride == sizeof(T) &&
                    key_stride_ % (uses.sums ? 512 : 2048) != 0),
          rows_(take_rows<T>(site.scratch, in_place_ ? 0 : site.most_keys, first_.size)) {}

    void load(Range keys) {
      keys_ = keys;
      is_checked_ = false;
      Row row = first_;
      row.data += keys.begin * key_stride_;
      if (in_place_) {
        rows_ = {reinterpret_cast<T*>(row.data), key_stride_ / static_cast<Index>(sizeof(T))};
      } else {
        load_rows(row, keys.size(), key_stride_, rows_);
      }
    }

    template <Index kPanel>
    void dot(const Tile& tile, const Lanes<kPanel>& lanes, Matrix<T> products) const {
      multiply_features<T>({rows_of(tile), lanes.at(tile.lanes.begin), products, tile.keys.size(),
                            tile.lanes.size(), first_.size, Old::kDropped, site_.lookahead},
                           multiply<Left::kAsIs, EveryTerm, T>);
    }

    template <Index kPanel>
    void add_weighted(const Visibility<T>& visibility, Matrix<T> weights, Panels<T, kPanel>& sums,
                      const T* rescale) {
      const Tile& tile = visibility.tile();
      const Product<T> product{rows_of(tile),
                               weights,
                               sums.at(tile.lanes.begin),
                               first_.size,
                               tile.lanes.size(),
                               tile.keys.size(),
                               start_adding(sums, tile, rescale),
                               site_.lookahead,
                               rescale};
      tile.partial.empty() || are_finite() ? multiply<Left::kTransposed>(product)
                                           : visibility.sum_over_keys(product);
    }

   private:
    Matrix<T> rows_of(const Tile& tile) const { return rows_.from(tile.keys.begin - keys_.begin); }

    bool are_finite() {
      if (!is_checked_) is_finite_ = is_finite(rows_, keys_.size(), first_.size);
      is_checked_ = true;
      return is_finite_;
    }

    const Site& site_;
    Row first_;
    Index key_stride_;
    bool in_place_;
    Matrix<T> rows_;
    Range keys_;
    bool is_checked_ = false;
    bool is_finite_ = false;
  };
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
