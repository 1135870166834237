// The row kernel's products with K or V: listed keys, with the features in the lanes.
#pragma once

#include <array>
#include <functional>
#include <numeric>
#include <type_traits>

#include "cpu/kernels/rows/key_lists.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Calls `use(features)` for each chunk of a head, and once for a head of size 0.
template <class Use>
MASKWISE_INLINE void for_each_chunk(Index size, const Use& use) {
  for (Index first = 0; first == 0 || first < size; first += kChunkFeatures) {
    use(Range{first, std::min(first + kChunkFeatures, size)});
  }
}

/// Calls `use(first, width)` to cover `size` features by groups of `width` vectors, a constant.
template <class T, int kVectors, class Use>
MASKWISE_INLINE void for_feature_groups(Index size, const Use& use, Index first = 0) {
  constexpr Index kStep = kVectors * Vec<T>::kLanes;
  for (; first + kStep - Vec<T>::kLanes < size; first += kStep) {
    use(first, std::integral_constant<int, kVectors>{});
  }
  if constexpr (kVectors > 1) for_feature_groups<T, kVectors / 2>(size, use, first);
}

/// Neighbouring lists with the same keys, for all of which a key's row is loaded once.
template <std::size_t kLists>
using Twins = std::span<const KeyList, kLists>;

inline constexpr std::size_t kMostTwins = kAccumulators >= 16 ? 4 : 2;

/// The registers that each of so many twins gets.
constexpr int registers_for(std::size_t twins) { return twins == 1 ? 8 : 4; }

template <class Use>
MASKWISE_INLINE void for_each_twins(std::span<const KeyList> lists, const Use& use) {
  while (!lists.empty()) {
    std::size_t count = 1;
    while (count < std::min(kMostTwins, lists.size()) && lists[count].repeats) ++count;
    const auto take = [&](auto twins) {
      use(twins);
      lists = lists.subspan(twins.size());
    };
    if (count == kMostTwins) {
      take(lists.first<kMostTwins>());
    } else {
      count == 1 ? take(lists.first<1>()) : take(lists.first<2>());
    }
  }
}

/// sums[key] += weight * rows[lane] for each pair. Row 0 of `sums` is key `first_key`.
template <class T, std::size_t kLists>
MASKWISE_NOINLINE void scatter(Twins<kLists> lists, const T* weights, Matrix<T> rows,
                               Range features, Matrix<T> sums, Index first_key) {
  using V = Vec<T>;
  const Matrix<const T> own{weights + lists[0].start, padded(lists[0].count)};
  for_feature_groups<T, registers_for(kLists)>(
      features.end,
      [=, keys = lists[0].keys, count = lists[0].count](Index first, auto vectors) {
        V values[vectors.value][kLists];
        MASKWISE_UNROLL
        for (int vector = 0; vector < vectors.value; ++vector) {
          MASKWISE_UNROLL
          for (std::size_t list = 0; list < kLists; ++list)
            values[vector][list] = V::load(rows[lists[list].lane] + first + (vector * V::kLanes));
        }
        for (Index index = 0; index < count; ++index) {
          V factors[kLists];
          MASKWISE_UNROLL
          for (std::size_t list = 0; list < kLists; ++list) factors[list] = V(own[list][index]);
          T* to = sums[keys[index] - first_key] + first;
          MASKWISE_UNROLL
          for (int vector = 0; vector < vectors.value; ++vector, to += V::kLanes) {
            V sum = V::load(to);
            MASKWISE_UNROLL
            for (std::size_t list = 0; list < kLists; ++list)
              sum = fma(factors[list], values[vector][list], sum);
            sum.store(to);
          }
        }
      },
      features.begin);
}

template <class T>
void scatter(const Turn& turn, const T* weights, Matrix<T> rows, Index size, Matrix<T> sums,
             Index first_key) {
  for_each_chunk(size, [&](Range features) {
    for_each_twins(turn.lists,
                   [&](auto lists) { scatter(lists, weights, rows, features, sums, first_key); });
  });
}

/// Key j's features begin `(j - first_key) * stride` elements after `data`.
template <class Stored>
struct KeyAddresses {
  const Stored* data;
  Index stride;
  Index first_key;

  const Stored* operator[](Key key) const { return data + ((key - first_key) * stride); }
};

template <class T>
class KeyRows {
  using V = Vec<T>;

 public:
  KeyRows(Scratch& scratch, const Tensor& tensor, const Block& block)
      : first_(tensor.row(block.batch(), block.key_head(), 0)),
        key_stride_(tensor.strides[2]),
        staying_keys_(count_staying_keys(tensor)),
        most_copied_(std::max(cached_keys<T>(first_.size), KeyList::kCapacity)),
        copy_{nullptr, padded(std::min(first_.size, kChunkFeatures))} {
    copy_.data = scratch.take<T>(most_copied_ * copy_.stride);
  }

  /// A few rows that see most keys, as in decoding, would otherwise wait for each of them.
  void fetch(const Turn& turn) const {
    if (turn.pairs < turn.keys.size() || std::ssize(turn.lists) > kStripRows) return;
    if (!lie_apart(first_, key_stride_)) return;
    for (Index key = turn.keys.begin; key < turn.keys.end; ++key)
      prefetch_row(first_, key * key_stride_);
  }

  /// For each pair, the dot product of its key and its lane's row, of which `row_of(lane, features,
  /// twin)` gives a padded part. The products after a list's last are arbitrary.
  template <class RowOf>
  MASKWISE_NOINLINE void dot(const Turn& turn, const RowOf& row_of, T* products) {
    alignas(64) T more[kMostTwins * KeyList::kCapacity];
    for_each_chunk(first_.size, [&](Range features) {
      for_each_list(turn, features, [&]<std::size_t kLists>(Twins<kLists> lists, auto rows) {
        std::array<const T*, kLists> lanes;
        for (std::size_t list = 0; list < kLists; ++list)
          lanes[list] = row_of(lists[list].lane, features, list);
        T* own = products + lists[0].start;
        dot_lists(lists[0], rows, lanes, features.size(), features.begin == 0 ? own : more);
        if (features.begin > 0) add_row(more, own, Index{kLists} * padded(lists[0].count));
      });
    });
  }

  /// For each list, its lane's row of `sums` is multiplied by its factor in `rescale`, unless that
  /// is null, and gains the keys' rows times their weights. Its padding becomes arbitrary.
  MASKWISE_NOINLINE void add_weighted(const Turn& turn, const T* weights, const T* rescale,
                                      Matrix<T> sums) {
    for_each_chunk(first_.size, [&](Range features) {
      const T* factors = rescale;
      for_each_list(turn, features, [&](auto lists, auto rows) {
        add_lists(lists, rows, weights, factors, features.size(), sums.from(0, features.begin));
        if (factors != nullptr) factors += lists.size();
      });
    });
  }

 private:
  static constexpr Index kReadsWorthACopy = 7;

  /// The keys whose rows can be loaded as vectors where they lie. A row's last vector may reach
  /// past its end, as long as another row ends later.
  static Index count_staying_keys(const Tensor& tensor) {
    const Index element = size_of(tensor.dtype);
    const Index beyond = round_up(tensor.shape[3], V::kLanes) - tensor.shape[3];
    if (tensor.strides[3] != element) return 0;
    if (beyond == 0) return tensor.shape[2];
    return beyond * element <= tensor.strides[2] ? tensor.shape[2] - 1 : 0;
  }

  bool can_stay(const Turn& turn) const { return turn.keys.end <= staying_keys_; }

  /// Whether to copy the turn's keys side by side. That pays when each is read several times, and
  /// they need converting, or lie on a fraction of the cache's sets or across its lines.
  bool copies(const Turn& turn, Range features) const {
    if (turn.keys.size() > most_copied_) return false;
    if (!can_stay(turn)) return turn.pairs >= turn.keys.size();
    const bool is_compact = key_stride_ == features.size() * first_.stride &&
                            reinterpret_cast<std::uintptr_t>(first_.data) % sizeof(V) == 0;
    if (is_compact && first_.stride == sizeof(T)) return false;
    return turn.pairs >= kReadsWorthACopy * turn.keys.size();
  }

  /// Calls `use(twins, rows)`, where `rows[twins[0].keys[i]]` points to those features of the key.
  template <class Use>
  MASKWISE_INLINE void for_each_list(const Turn& turn, Range features, const Use& use) {
    const Row part = first_.part(features);
    const auto row_of = [&](Index key) {
      return Row{part.data + (key * key_stride_), part.dtype, part.size, part.stride};
    };
    if (copies(turn, features)) {
      if (copied_keys_ != turn.keys || copied_features_ != features) {
        load_rows(row_of(turn.keys.begin), turn.keys.size(), key_stride_, copy_);
      }
      copied_keys_ = turn.keys;
      copied_features_ = features;
      const KeyAddresses<T> rows{copy_.data, copy_.stride, turn.keys.begin};
      for_each_twins(turn.lists, [&](auto lists) { use(lists, rows); });
    } else if (can_stay(turn)) {
      with_float_type(part.dtype, [&]<class Stored>(Stored) {
        if constexpr (kHasVectorForm<T, Stored>) {
          const KeyAddresses<Stored> rows{reinterpret_cast<const Stored*>(part.data),
                                          key_stride_ / Index{sizeof(Stored)}, 0};
          for_each_twins(turn.lists, [&](auto lists) { use(lists, rows); });
        }
      });
    } else {
      copied_keys_ = {};
      for (KeyList list : turn.lists) {
        for (Index index = 0; index < round_up(list.count, 4); ++index) {
          load_row(row_of(list.keys[index]), copy_[index]);
        }
        list.keys = kCounting.data();
        use(Twins<1>(&list, 1), KeyAddresses<T>{copy_.data, copy_.stride, 0});
      }
    }
  }

  /// The products of twins lie as their lists do.
  template <class Stored, std::size_t kLists>
  static MASKWISE_NOINLINE void dot_lists(const KeyList& list, KeyAddresses<Stored> rows,
                                          const std::array<const T*, kLists>& lanes, Index size,
                                          T* products) {
    constexpr int kKeys = registers_for(kLists);
    const Key* keys = list.keys;
    const Index count = list.count;
    const Matrix<T> to{products, padded(count)};
    Index index = 0;
    for (; index + kKeys - 4 < count; index += kKeys)
      dot_group<kKeys>(keys + index, rows, lanes, size, to.from(0, index));
    if (kKeys > 4 && index < count)
      dot_group<4>(keys + index, rows, lanes, size, to.from(0, index));
  }

  template <int kKeys, class Stored, std::size_t kLists>
  static MASKWISE_INLINE void dot_group(const Key* keys, KeyAddresses<Stored> rows,
                                        const std::array<const T*, kLists>& lanes, Index size,
                                        Matrix<T> products) {
    const Stored* starts[kKeys];
    V sums[kLists][kKeys];
    MASKWISE_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      starts[key] = rows[keys[key]];
      MASKWISE_UNROLL
      for (std::size_t list = 0; list < kLists; ++list) sums[list][key] = V(0);
    }
    const auto add = [&](Index feature, const auto& clean) MASKWISE_INLINE_LAMBDA {
      V values[kLists];
      MASKWISE_UNROLL
      for (std::size_t list = 0; list < kLists; ++list)
        values[list] = V::load(lanes[list] + feature);
      MASKWISE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const V row = clean(V::load(starts[key] + feature));
        MASKWISE_UNROLL
        for (std::size_t list = 0; list < kLists; ++list)
          sums[list][key] = fma(values[list], row, sums[list][key]);
      }
    };
    const Index whole = size & -V::kLanes;
    for (Index feature = 0; feature < whole; feature += V::kLanes) add(feature, std::identity{});
    if (whole < size) {
      const auto beyond = lanes_from<T>(size - whole);
      add(whole, [&](V values) { return select(beyond, V(0), values); });
    }
    MASKWISE_UNROLL
    for (std::size_t list = 0; list < kLists; ++list) {
      const V* own = sums[list];
      MASKWISE_UNROLL
      for (int key = 0; key < kKeys; key += 4)
        store_sums(own[key], own[key + 1], own[key + 2], own[key + 3], products[list] + key);
    }
  }

  template <class Stored, std::size_t kLists>
  static MASKWISE_NOINLINE void add_lists(Twins<kLists> lists, KeyAddresses<Stored> rows,
                                          const T* weights, const T* rescale, Index size,
                                          Matrix<T> results) {
    const Matrix<const T> own{weights + lists[0].start, padded(lists[0].count)};
    for_feature_groups<T, registers_for(kLists)>(
        size, [=, keys = lists[0].keys, count = lists[0].count](Index first, auto vectors) {
          V sums[kLists][vectors.value];
          MASKWISE_UNROLL
          for (std::size_t list = 0; list < kLists; ++list) {
            MASKWISE_UNROLL
            for (int vector = 0; vector < vectors.value; ++vector) sums[list][vector] = V(0);
          }
          for (Index index = 0; index < count; ++index) {
            const Stored* row = rows[keys[index]] + first;
            MASKWISE_UNROLL
            for (int vector = 0; vector < vectors.value; ++vector) {
              const V values = V::load(row + (vector * V::kLanes));
              MASKWISE_UNROLL
              for (std::size_t list = 0; list < kLists; ++list)
                sums[list][vector] = fma(V(own[list][index]), values, sums[list][vector]);
            }
          }
          MASKWISE_UNROLL
          for (std::size_t list = 0; list < kLists; ++list) {
            const V factor(rescale != nullptr ? rescale[list] : 1);
            T* to = results[lists[list].lane] + first;
            MASKWISE_UNROLL
            for (int vector = 0; vector < vectors.value; ++vector, to += V::kLanes)
              fma(V::load(to), factor, sums[list][vector]).store(to);
          }
        });
  }

  static constexpr auto kCounting = [] {
    std::array<Key, KeyList::kCapacity> keys{};
    std::iota(keys.begin(), keys.end(), 0);
    return keys;
  }();

  Row first_;
  Index key_stride_;
  Index staying_keys_;
  Index most_copied_;
  Matrix<T> copy_;
  Range copied_keys_;
  Range copied_features_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
