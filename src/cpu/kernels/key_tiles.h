// The tile kernel's view of K or V.
#pragma once

#include "cpu/kernels/matrix.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Rows whose stride is a large power of two fall on few sets of the L1 cache. A product that goes
/// down the columns keeps a line of every row there, and so suffers from smaller strides too.
enum class Reading : std::uint8_t { kAlongRows, kDownColumns };

/// Holds the rows of a range of keys: in place if they are of the sum type and spread over the
/// caches, and otherwise as a copy.
template <class T>
class KeyTiles {
 public:
  KeyTiles(Scratch& scratch, const Tensor& tensor, const Block& block, Index most_keys,
           Reading reading)
      : first_(tensor.row(block.batch(), block.key_head(), 0)),
        key_stride_(tensor.strides[2]),
        in_place_(tensor.dtype == sum_type(tensor.dtype) && first_.stride == sizeof(T) &&
                  key_stride_ % (reading == Reading::kAlongRows ? 2048 : 512) != 0),
        rows_(take_rows<T>(scratch, in_place_ ? 0 : most_keys, first_.size)) {}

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

  Index features() const { return first_.size; }

  /// Row 0 is the tile's first key.
  Matrix<T> of(const Tile& tile) const { return rows_.from(tile.keys.begin - keys_.begin); }

  bool are_finite() {
    if (!is_checked_) is_finite_ = is_finite(rows_, keys_.size(), features());
    is_checked_ = true;
    return is_finite_;
  }

 private:
  Row first_;
  Index key_stride_;
  bool in_place_;
  Matrix<T> rows_;
  Range keys_;
  bool is_checked_ = false;
  bool is_finite_ = false;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
