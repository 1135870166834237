// Matrices in working memory, and moving rows between them and the caller's tensors.
#pragma once

#include <cstring>
#include <type_traits>

#include "base/scratch.h"
#include "cpu/kernels.h"
#include "cpu/kernels/math.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

template <class T>
struct Matrix {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + (row * stride); }
  Matrix from(Index row, Index column = 0) const {
    return {data + (row * stride) + column, stride};
  }
};

template <class T>
inline constexpr Index kLineElements = 64 / sizeof(T);

/// An odd number of cache lines, so that a column falls on all sets of the L1 cache.
template <class T>
constexpr Index spread_stride(Index columns) {
  return (divide_up(columns, kLineElements<T>) | 1) * kLineElements<T>;
}

constexpr Index padded(Index size) { return round_up(size, kRowPadding); }

template <class T>
Matrix<T> take_rows(Scratch& scratch, Index rows, Index size) {
  const Index stride = spread_stride<T>(padded(size));
  return {scratch.take<T>(rows * stride), stride};
}

template <class T>
void clear(T* data, Index count) {
  std::memset(data, 0, count * sizeof(T));
}

/// Whether Vec<T> loads and stores this type.
template <class T, class Stored>
inline constexpr bool kHasVectorForm = (sizeof(T) == 8) == (sizeof(Stored) == 8);

/// Reads a row of any float type and stride, times `factor`, and pads it with zeros.
template <class T>
void load_row(const Row& row, T* to, T factor = 1) {
  using V = Vec<T>;
  with_float_type(row.dtype, [&]<class Stored>(Stored) {
    const Index size = row.size;
    Index index = 0;
    if constexpr (kHasVectorForm<T, Stored>) {
      const auto* from = reinterpret_cast<const Stored*>(row.data);
      const Index whole = row.stride == sizeof(Stored) ? size - (size % V::kLanes) : 0;
      for (; index < whole; index += V::kLanes)
        (V::load(from + index) * V(factor)).store(to + index);
    }
    for (Index rest = index; rest < padded(size); rest += V::kLanes) V(0).store(to + rest);
    for (; index < size; ++index) to[index] = convert<T>(row.at<Stored>(index)) * factor;
  });
}

template <class T>
void store_row(const T* from, const Row& row, T factor = 1) {
  using V = Vec<T>;
  with_float_type(row.dtype, [&]<class Stored>(Stored) {
    const Index size = row.size;
    Index index = 0;
    if constexpr (kHasVectorForm<T, Stored>) {
      auto* to = reinterpret_cast<Stored*>(row.data);
      const Index whole = row.stride == sizeof(Stored) ? size - (size % V::kLanes) : 0;
      for (; index < whole; index += V::kLanes)
        (V::load(from + index) * V(factor)).store(to + index);
    }
    for (; index < size; ++index) row.at<Stored>(index) = convert<Stored>(from[index] * factor);
  });
}

/// `to` += `factor` * `from`, over a padded row.
template <class T>
void add_row(const T* from, T* to, Index size, T factor = 1) {
  using V = Vec<T>;
  for (Index index = 0; index < size; index += V::kLanes) {
    fma(V::load(from + index), V(factor), V::load(to + index)).store(to + index);
  }
}

/// Both sizes are rounded up to whole vectors.
template <class T>
void transpose(Matrix<T> from, Index rows, Index columns, Matrix<T> to) {
  for (Index row = 0; row < rows; row += Vec<T>::kLanes) {
    for (Index column = 0; column < columns; column += Vec<T>::kLanes) {
      transpose(from[row] + column, from.stride, to[column] + row, to.stride);
    }
  }
}

template <class T>
bool is_finite(Matrix<T> matrix, Index rows, Index columns) {
  using V = Vec<T>;
  // x - x is 0 unless x is infinite or NaN.
  const Index whole = columns - (columns % V::kLanes);
  std::uint32_t bad = 0;
  for (Index row = 0; row < rows; ++row) {
    const T* values = matrix[row];
    V sum(0);
    T rest = 0;
    for (Index column = 0; column < whole; column += V::kLanes)
      sum = fma(V::load(values + column), V(0), sum);
    for (Index column = whole; column < columns; ++column) rest += values[column] * 0;
    bad |= bits_of(differs(sum, V(rest)));
  }
  return bad == 0;
}

/// A block's rows with the queries in the lanes: for each panel of kPanel lanes, one row a feature.
template <class T, Index kPanel>
class Panels {
 public:
  static constexpr Index kStride =
      kPanel > kTileVectors* Vec<T>::kLanes ? spread_stride<T>(kPanel) : kPanel;

  Panels(Scratch& scratch, Index lanes, Index features)
      : lanes_(lanes),
        features_(padded(features)),
        data_(scratch.take<T>(divide_up(lanes, kPanel) * features_ * kStride)) {}

  /// The features of the lanes from `lane` to the end of its panel.
  Matrix<T> at(Index lane) const {
    return {data_ + (lane / kPanel * features_ * kStride) + (lane % kPanel), kStride};
  }

  void clear() const {
    for (Index lane = 0; lane < lanes_; lane += kStripRows) {
      for (Index feature = 0; feature < features_; ++feature)
        MASKWISE_ISA::clear(at(lane)[feature], kStripRows);
    }
  }

  void read(Matrix<T> rows) const {
    for (Index lane = 0; lane < lanes_; lane += kStripRows)
      transpose(rows.from(lane), kStripRows, features_, at(lane));
  }

  void write(Matrix<T> rows) const {
    for (Index lane = 0; lane < lanes_; lane += kStripRows)
      transpose(at(lane), features_, kStripRows, rows.from(lane));
  }

 private:
  Index lanes_;
  Index features_;
  T* data_;
};

/// Gives the tile kernel the rows of K or V, in place if they are of the sum type and close enough
/// together to spread over the cache, and otherwise as a copy.
template <class T>
class KeyTiles {
 public:
  KeyTiles(Scratch& scratch, const Tensor& tensor, const Block& block, Index most_keys)
      : first_(tensor.row(block.batch(), block.key_head(), 0)),
        key_stride_(tensor.strides[2]),
        in_place_(tensor.dtype == sum_type(tensor.dtype) && first_.stride == sizeof(T) &&
                  key_stride_ % kAwkwardStride != 0),
        copy_(take_rows<T>(scratch, in_place_ ? 0 : most_keys, first_.size)) {}

  /// Row 0 is key `keys.begin`. A copy lasts until the next call.
  Matrix<T> load(Range keys) const {
    Row row = first_;
    row.data += keys.begin * key_stride_;
    if (in_place_)
      return {reinterpret_cast<T*>(row.data), key_stride_ / static_cast<Index>(sizeof(T))};
    for (Index key = 0; key < keys.size(); ++key) {
      load_row(Row{row.data + (key * key_stride_), row.dtype, row.size, row.stride}, copy_[key]);
    }
    return copy_;
  }

 private:
  // Rows a multiple of this apart fall on an eighth of the L1 sets, or fewer.
  static constexpr Index kAwkwardStride = 512;

  Row first_;
  Index key_stride_;
  bool in_place_;
  Matrix<T> copy_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
