// The row kernel's steps. A warp owns one query, and takes its visible keys 32 at a time: a lane
// has one key for the softmax, and every 32nd feature for the products.
#pragma once

#include "cuda/kernels/rows.h"

namespace maskwise::detail::gpu {

inline constexpr int kRowThreads = 2 * kLanes;

template <class T>
class RowWarp {
 public:
  /// A warp's shared memory, if it keeps sums of `features` features.
  static constexpr Index shared_bytes(Index features) {
    return round_up(sizeof(Shared) + (features * sizeof(T)), 16);
  }

  MASKWISE_DEVICE RowWarp(const Call& call, RowId row, Index features)
      : call_(call),
        row_(row),
        shared_(*shared_at<Shared>(static_cast<int>(warp_index() * shared_bytes(features)))) {
    for (int feature = lane_index(); feature < features; feature += kLanes) sums()[feature] = 0;
  }

  /// A lane touches only its own features.
  MASKWISE_DEVICE T* sums() const { return reinterpret_cast<T*>(&shared_ + 1); }

  /// Calls `use(key, has_key)` in all lanes, for each group of keys. A lane without one repeats
  /// another's.
  template <class Use>
  MASKWISE_DEVICE void for_each_group(const Use& use) {
    const PlanView& plan = call_.plan;
    const RowSummary summary = summary_of(plan, row_);
    for (Key chunk = summary.begin / 32 * 32; chunk < summary.end;) {
      int count = 0;
      sync_warp();
      for (; count < kSpareKeys && chunk < summary.end; chunk += kChunkKeys) {
        chunk = smaller(skip_hidden(plan.formula, row_, chunk), summary.end) / 32 * 32;
        const Key first = chunk + (lane_index() * 32);
        count = append(visible_word(plan, row_, summary, first), first, count);
      }
      sync_warp();
      for (group_ = shared_.keys; count > 0; count -= kLanes, group_ += kLanes) {
        size_ = smaller(count, int{kLanes});
        use(group_[smaller(lane_index(), size_ - 1)], lane_index() < size_);
      }
    }
  }

  /// The dot product of a row with the lane's key's row of `tensor`.
  MASKWISE_DEVICE T dot(const Row& row, const Tensor& tensor) const {
    T own = 0;
    with_stored_type<T>(tensor, [&]<class Stored>(Stored) {
      for (int first = 0; first < size_; first += kKeysInFlight) {
        T sums[kKeysInFlight] = {};
        for (int feature = lane_index(); feature < row.size; feature += kLanes) {
          const T factor = convert<T>(row.at<Stored>(feature));
          MASKWISE_UNROLLED
          for (int turn = 0; turn < kKeysInFlight; ++turn) {
            sums[turn] +=
                factor *
                convert<T>(
                    key_row(tensor, smaller(first + turn, size_ - 1)).template at<Stored>(feature));
          }
        }
        MASKWISE_UNROLLED
        for (int turn = 0; turn < kKeysInFlight; ++turn) {
          const T sum = sum_of_lanes(sums[turn]);
          if (first + turn == lane_index()) own = sum;
        }
      }
    });
    return own;
  }

  /// The score of the lane's key, and the softcap's derivative there.
  MASKWISE_DEVICE T score(const RowState<T>& state, bool is_biased, Key key, T& slope) const {
    T score = times(dot(own_row(call_.q), call_.k), call_.scale.as<T>());
    slope = 1;
    if (call_.caps) score = cap_score(call_, score, slope);
    for_each_bias(call_.plan, is_biased,
                  [&](const Tensor& bias) { score += own_row(bias).template get<T>(key); });
    for (const Listed& bias : call_.plan.listed_biases) score += listed_bias<T>(bias, row_, key);
    if (call_.plan.anchors == nullptr) return score;
    return score + bias_by_distance<T>({call_.table, row_.batch, row_.head}, state,
                                       rank_of(call_.plan, row_.batch, key));
  }

  /// sums = sums * shrink + the keys' rows of `tensor`, each times its lane's weight.
  MASKWISE_DEVICE void add_weighted(T shrink, T weight, const Tensor& tensor) const {
    publish(weight);
    with_stored_type<T>(tensor, [&]<class Stored>(Stored) {
      for (int feature = lane_index(); feature < tensor.shape[3]; feature += kLanes) {
        T sum = 0;
        MASKWISE_UNROLLED_BY(8)
        for (int at = 0; at < size_; ++at)
          sum += shared_.weights[at] * convert<T>(key_row(tensor, at).template at<Stored>(feature));
        sums()[feature] = (sums()[feature] * shrink) + sum;
      }
    });
  }

  /// Adds a row, times each lane's weight, to its key's row of `sums`, in any order.
  MASKWISE_DEVICE void scatter(T weight, const Row& row, const Tensor& sums) const {
    publish(weight);
    for (int feature = lane_index(); feature < row.size; feature += kLanes) {
      const T value = row.get<T>(feature);
      for (int at = 0; at < size_; ++at)
        atomic_add(&key_row(sums, at).template at<T>(feature), shared_.weights[at] * value);
    }
  }

  MASKWISE_DEVICE Row own_row(const Tensor& tensor) const {
    return tensor.row(row_.batch, row_.head, row_.query);
  }

 private:
  static constexpr int kChunkKeys = kLanes * 32;
  static constexpr int kSpareKeys = 128;  // The list is worked off once it has so many.
  static constexpr int kKeysInFlight = 4;

  struct Shared {
    T weights[kLanes];
    Key keys[kSpareKeys + kChunkKeys];
  };

  /// Lists the keys of all lanes' words after the `count` that are there, and returns the new
  /// count.
  MASKWISE_DEVICE int append(Word word, Key first, int count) const {
    int end = count_bits(word);
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int before = shuffle(end, (lane_index() - distance) & (kLanes - 1));
      if (lane_index() >= distance) end += before;
    }
    Key* next = shared_.keys + count + end - count_bits(word);
    for (; word != 0; word &= word - 1) *next++ = first + lowest_bit(word);
    return count + shuffle(end, kLanes - 1);
  }

  MASKWISE_DEVICE void publish(T weight) const {
    sync_warp();
    shared_.weights[lane_index()] = weight;
    sync_warp();
  }

  MASKWISE_DEVICE Row key_row(const Tensor& tensor, int at) const {
    return tensor.row(row_.batch, key_head_, group_[at]);
  }

  const Call& call_;
  RowId row_;
  Shared& shared_;
  Key key_head_ = static_cast<Key>(row_.head) / call_.group;
  const Key* group_ = nullptr;
  int size_ = 0;
};

}  // namespace maskwise::detail::gpu
