// Matrices in working memory, and moving rows between them and the caller's tensors.
#pragma once

#include <cstring>
#include <type_traits>

#include "base/scratch.h"
#include "cpu/kernels.h"
#include "cpu/kernels/common/math.h"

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

constexpr Index padded(Index size) { return (size + kRowPadding - 1) & -kRowPadding; }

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

template <class Stored, class T>
MASKWISE_INLINE void load_row_of(const Row& row, T* to, T factor) {
  using V = Vec<T>;
  const Index size = row.size;
  Index index = 0;
  if constexpr (kHasVectorForm<T, Stored>) {
    const auto* from = reinterpret_cast<const Stored*>(row.data);
    const Index whole = row.stride == sizeof(Stored) ? size & -V::kLanes : 0;
    for (; index < whole; index += V::kLanes) (V::load(from + index) * V(factor)).store(to + index);
  }
  if (index == padded(size)) return;
  for (Index rest = index; rest < padded(size); rest += V::kLanes) V(0).store(to + rest);
  for (; index < size; ++index) to[index] = convert<T>(row.at<Stored>(index)) * factor;
}

/// Reads a row of any float type and stride, times `factor`, and pads it with zeros.
template <class T>
void load_row(const Row& row, T* to, T factor = 1) {
  with_float_type(row.dtype, [&]<class Stored>(Stored) { load_row_of<Stored>(row, to, factor); });
}

/// The hardware fetches ahead only where rows follow each other. Loops over others ask for the row
/// this far ahead themselves.
inline constexpr Index kRowsAhead = 12;

/// Whether rows like this one, `step` bytes apart, need that.
inline bool lie_apart(const Row& row, Index step) {
  return row.stride == size_of(row.dtype) && step > row.size * row.stride;
}

MASKWISE_INLINE void prefetch_row(const Row& first, Index offset) {
  for (Index byte = 0; byte < first.size * first.stride; byte += 64)
    prefetch(first.data + offset + byte);
}

/// As `load_row`, for `count` rows that lie `step` bytes apart.
template <class T>
MASKWISE_NOINLINE void load_rows(Row first, Index count, Index step, Matrix<T> to) {
  with_float_type(first.dtype, [=]<class Stored>(Stored) {
    const Index fetched = lie_apart(first, step) ? count : 0;
    for (Index index = 0; index < count; ++index) {
      if (index + kRowsAhead < fetched) prefetch_row(first, (index + kRowsAhead) * step);
      load_row_of<Stored>({first.data + (index * step), first.dtype, first.size, first.stride},
                          to[index], T{1});
    }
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
  // 0 x is 0 unless x is infinite or NaN. Four sums hide the latency.
  const Index whole = columns - (columns % V::kLanes);
  V sums[4] = {V(0), V(0), V(0), V(0)};
  T rest = 0;
  for (Index first = 0; first < rows; first += 4) {
    for (Index column = 0; column < whole; column += V::kLanes) {
      MASKWISE_UNROLL
      for (int turn = 0; turn < 4; ++turn) {
        const T* row = matrix[std::min(first + turn, rows - 1)];
        sums[turn] = fma(V::load(row + column), V(0), sums[turn]);
      }
    }
  }
  for (Index row = 0; row < rows && whole < columns; ++row) {
    for (Index column = whole; column < columns; ++column) rest += matrix[row][column] * 0;
  }
  return bits_of(differs(sums[0] + sums[1] + sums[2] + sums[3], V(rest))) == 0;
}

/// Reads the rows of a tensor for some of a block's lanes. Those that see nothing become zeros,
/// whatever they hold.
template <class T>
Matrix<T> load_lanes(const Block& block, Range lanes, const Tensor& tensor, T factor,
                     Matrix<T> to) {
  for (Index index = 0; index < lanes.size(); ++index) {
    const Lane& lane = block.lane(lanes.begin + index);
    if (lane.sees_keys()) {
      load_row(tensor.row(block.batch(), lane.head, lane.query), to[index], factor);
    } else {
      clear(to[index], padded(tensor.shape[3]));
    }
  }
  return to;
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
