// The row kernel's view of K or V: listed keys, with the features in the lanes.
#pragma once

#include <array>
#include <numeric>

#include "cpu/kernels/matrix.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Some keys that one row sees. The last is repeated up to a whole vector.
struct KeyList {
  static constexpr Index kCapacity = 128;

  Index lane;
  bool biased;
  Index count;
  alignas(64) Key keys[kCapacity];
};

/// Calls `use(list)` for all the pairs of a block that are the row kernel's.
template <class Use>
void for_each_key_list(const Problem& problem, const Block& block, const Use& use) {
  KeyList list;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled before each use.
  for (Range keys = block.next_row_keys({}); !keys.empty(); keys = block.next_row_keys(keys)) {
    for (Index strip = 0; strip < block.lanes() / kStripRows; ++strip) {
      list.biased = block.strips()[strip].biased;
      for (const Run& run : block.runs(strip, keys)) {
        if (run.kind != RunKind::kRows) continue;
        for (Index row = 0; row < block.strips()[strip].rows.size(); ++row) {
          list.lane = (strip * kStripRows) + row;
          for (Range rest = overlap(run.keys(), keys); !rest.empty();) {
            list.count = problem.plan->sets.list(block.lane(list.lane).spans(), rest, list.keys,
                                                 KeyList::kCapacity);
            if (list.count == 0) break;
            for (Index index = list.count; index < padded(list.count); ++index)
              list.keys[index] = list.keys[list.count - 1];
            use(list);
          }
        }
      }
    }
  }
}

/// Calls `use(first, width)` to cover `size` features by groups of `width` vectors, a constant.
template <class T, int kVectors = 8, class Use>
MASKWISE_INLINE void for_feature_groups(Index size, const Use& use, Index first = 0) {
  constexpr Index kStep = kVectors * Vec<T>::kLanes;
  for (; first + kStep <= size; first += kStep) use(first, std::integral_constant<int, kVectors>{});
  if constexpr (kVectors > 1) for_feature_groups<T, kVectors / 2>(size, use, first);
}

/// sums[key] += weights[i] * row for each listed key. Row 0 of `sums` is key `first_key`.
template <class T>
void scatter(const KeyList& list, const T* weights, const T* row, Index size, Matrix<T> sums,
             Index first_key) {
  using V = Vec<T>;
  const Index count = list.count;
  for_feature_groups<T>(round_up(size, V::kLanes), [&](Index first, auto vectors) {
    V values[vectors.value];
    MASKWISE_UNROLL
    for (int vector = 0; vector < vectors.value; ++vector)
      values[vector] = V::load(row + first + (vector * V::kLanes));
    for (Index index = 0; index < count; ++index) {
      T* sum = sums[list.keys[index] - first_key] + first;
      const V weight(weights[index]);
      MASKWISE_UNROLL
      for (int vector = 0; vector < vectors.value; ++vector) {
        fma(weight, values[vector], V::load(sum + (vector * V::kLanes)))
            .store(sum + (vector * V::kLanes));
      }
    }
  });
}

template <class T>
class KeyRows {
  using V = Vec<T>;

 public:
  KeyRows(Scratch& scratch, const Tensor& tensor, const Block& block)
      : first_(tensor.row(block.batch(), block.key_head(), 0)),
        key_stride_(tensor.strides[2]),
        size_(round_up(first_.size, V::kLanes)),
        in_place_(is_read_in_place(tensor, size_of(tensor.dtype), V::kLanes)),
        gathered_(take_rows<T>(scratch, in_place_ ? 0 : KeyList::kCapacity, first_.size)) {}

  /// Writes the dot product of `row` and each listed key, and anything finite or not after those,
  /// up to a multiple of four.
  void dot(const KeyList& list, const T* row, T* products) const {
    with_rows(list, [&](auto row_of) {
      Index index = 0;
      for (; index + 4 < list.count; index += 8) dot_group<8>(row, row_of, index, products);
      if (index < list.count) dot_group<4>(row, row_of, index, products);
    });
  }

  /// sum = sum * rescale + the listed keys' rows, each times its weight.
  void add_weighted(const KeyList& list, const T* weights, T rescale, T* sum) const {
    const Index count = list.count;
    with_rows(list, [&](auto row_of) {
      for_feature_groups<T>(size_, [&](Index first, auto vectors) {
        V sums[vectors.value];
        MASKWISE_UNROLL
        for (int vector = 0; vector < vectors.value; ++vector) sums[vector] = V(0);
        for (Index index = 0; index < count; ++index) {
          const auto* values = row_of(index) + first;
          const V weight(weights[index]);
          MASKWISE_UNROLL
          for (int vector = 0; vector < vectors.value; ++vector) {
            sums[vector] = fma(weight, V::load(values + (vector * V::kLanes)), sums[vector]);
          }
        }
        MASKWISE_UNROLL
        for (int vector = 0; vector < vectors.value; ++vector) {
          T* to = sum + first + (vector * V::kLanes);
          fma(V::load(to), V(rescale), sums[vector]).store(to);
        }
      });
    });
  }

 private:
  /// Calls `use(row_of)`, where `row_of(i)` points to the features of the list's key i.
  template <class Use>
  MASKWISE_INLINE void with_rows(const KeyList& list, const Use& use) const {
    if (!in_place_) {
      for (Index index = 0; index < round_up(list.count, 4); ++index) {
        load_row(Row{first_.data + (list.keys[index] * key_stride_), first_.dtype, first_.size,
                     first_.stride},
                 gathered_[index]);
      }
      use([rows = gathered_](Index index) { return rows[index]; });
      return;
    }
    with_float_type(first_.dtype, [&]<class Stored>(Stored) {
      if constexpr (kHasVectorForm<T, Stored>) {
        use([data = first_.data, stride = key_stride_, keys = list.keys](Index index) {
          return reinterpret_cast<const Stored*>(data + (keys[index] * stride));
        });
      }
    });
  }

  template <int kKeys, class RowOf>
  MASKWISE_INLINE void dot_group(const T* row, const RowOf& row_of, Index first,
                                 T* products) const {
    decltype(row_of(0)) keys[kKeys];
    V sums[kKeys];
    MASKWISE_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      keys[key] = row_of(first + key);
      sums[key] = V(0);
    }
    for (Index feature = 0; feature < size_; feature += V::kLanes) {
      const V values = V::load(row + feature);
      MASKWISE_UNROLL
      for (int key = 0; key < kKeys; ++key)
        sums[key] = fma(values, V::load(keys[key] + feature), sums[key]);
    }
    MASKWISE_UNROLL
    for (int key = 0; key < kKeys; key += 4)
      store_sums(sums[key], sums[key + 1], sums[key + 2], sums[key + 3], products + first + key);
  }

  Row first_;
  Index key_stride_;
  Index size_;
  bool in_place_;
  Matrix<T> gathered_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
