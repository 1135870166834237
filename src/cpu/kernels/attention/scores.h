// From products to scores: the softcap and the biases. Both passes use this.
#pragma once

#include <cstdlib>

#include "cpu/kernels/rows/key_rows.h"
#include "cpu/kernels/tiles/panels.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Caps `count` scores, rounded up to whole vectors. `slopes`, if given, gets the derivatives.
template <class T>
void apply_softcap(double softcap, T* scores, Index count, T* slopes) {
  using V = Vec<T>;
  const V cap(static_cast<T>(softcap));
  const V inverse(static_cast<T>(1 / softcap));
  for (Index index = 0; index < count; index += V::kLanes) {
    const V squashed = tanh(V::load(scores + index) * inverse);
    (squashed * cap).store(scores + index);
    if (slopes != nullptr) (V(1) - (squashed * squashed)).store(slopes + index);
  }
}

/// The scores of tiles: row r is key `tile.keys.begin + r`, column l lane `tile.lanes.begin + l`.
template <class T, Index kPanel, Index kMostKeys>
class TileScores {
  using V = Vec<T>;

 public:
  TileScores(Scratch& scratch, const Problem& problem, const Block& block)
      : problem_(problem),
        block_(block),
        bias_rows_(take_rows<T>(scratch, kStripRows, kMostKeys)),
        bias_lanes_(take_rows<T>(scratch, padded(kMostKeys), kStripRows)) {}

  static Matrix<T> take_tile(Scratch& scratch) {
    constexpr Index kStride = Panels<T, kPanel>::kStride;
    return {scratch.take<T>(padded(kMostKeys) * kStride), kStride};
  }

  /// Turns products into scores. `slopes`, unless its data is null, gets the softcap's derivatives.
  void complete(const Tile& tile, Matrix<T> scores, Matrix<T> slopes = {}) const {
    for (Index key = 0; problem_.softcap > 0 && key < tile.keys.size(); ++key) {
      apply_softcap(problem_.softcap, scores[key], tile.lanes.size(), slopes[key]);
    }
    if (!tile.biased) return;
    for (const Tensor& bias : problem_.biases) {
      for (Index lane = 0; lane < tile.lanes.size(); lane += V::kLanes) {
        add_bias(bias, tile.lanes.begin + lane, tile.keys, scores.from(0, lane));
      }
    }
    for (const ListedEntries* bias : problem_.listed_biases) add_bias(*bias, tile, scores);
    if (problem_.plan->alibi) add_bias(*problem_.plan->alibi, tile, scores);
  }

 private:
  void add_bias(const Slopes& alibi, const Tile& tile, Matrix<T> scores) const {
    for (Index first = 0; first < tile.lanes.size(); first += V::kLanes) {
      T slopes[V::kLanes];
      T distances[V::kLanes];
      for (Index index = 0; index < V::kLanes; ++index) {
        const Slope row =
            slope_of(alibi, block_.batch(), block_.lane(tile.lanes.begin + first + index));
        slopes[index] = static_cast<T>(-row.slope);
        distances[index] = static_cast<T>(row.anchor - tile.keys.begin);
      }
      for (Index key = 0; key < tile.keys.size(); ++key) {
        const V distance = V::load(distances) - V(static_cast<T>(key));
        T* score = scores[key] + first;
        fma(V::load(slopes), max(distance, V(0) - distance), V::load(score)).store(score);
      }
    }
  }

  void add_bias(const ListedEntries& bias, const Tile& tile, Matrix<T> scores) const {
    for (Index index = 0; index < tile.lanes.size(); ++index) {
      const Lane& lane = block_.lane(tile.lanes.begin + index);
      if (!lane.sees_keys()) continue;
      const Range entries = bias.find({block_.batch(), lane.head, lane.query}, tile.keys);
      for (Index entry = entries.begin; entry < entries.end; ++entry) {
        scores[bias.keys[entry] - tile.keys.begin][index] += convert<T>(bias.values[entry]);
      }
    }
  }

  void add_bias(const Tensor& bias, Index first_lane, Range keys, Matrix<T> scores) const {
    for (Index index = 0; index < V::kLanes; ++index) {
      const Lane& lane = block_.lane(first_lane + index);
      if (lane.sees_keys()) {
        load_row(bias.row(block_.batch(), lane.head, lane.query).part(keys), bias_rows_[index]);
      } else {
        clear(bias_rows_[index], padded(keys.size()));
      }
    }
    transpose(bias_rows_, V::kLanes, keys.size(), bias_lanes_);
    for (Index key = 0; key < keys.size(); ++key) {
      (V::load(scores[key]) + V::load(bias_lanes_[key])).store(scores[key]);
    }
  }

  const Problem& problem_;
  const Block& block_;
  Matrix<T> bias_rows_;
  Matrix<T> bias_lanes_;
};

/// The scores of key lists.
template <class T>
class ListScores {
 public:
  ListScores(const Problem& problem, const Block& block) : problem_(problem), block_(block) {}

  /// Turns a list's products into scores. `slopes`, if given, gets the softcap's derivatives.
  void complete(const KeyList& list, T* scores, T* slopes = nullptr) const {
    if (problem_.softcap > 0) apply_softcap(problem_.softcap, scores, list.count, slopes);
    if (list.biased) add_biases(list, scores);
  }

 private:
  void add_biases(const KeyList& list, T* scores) const {
    const Lane& lane = block_.lane(list.lane);
    for (const Tensor& bias : problem_.biases) {
      const Row row = bias.row(block_.batch(), lane.head, lane.query);
      with_float_type(row.dtype, [&]<class Stored>(Stored) {
        for (Index index = 0; index < list.count; ++index) {
          scores[index] += convert<T>(row.at<Stored>(list.keys[index]));
        }
      });
    }
    for (const ListedEntries* bias : problem_.listed_biases) {
      const Range entries = bias->find({block_.batch(), lane.head, lane.query},
                                       {list.keys[0], list.keys[list.count - 1] + 1});
      for (Index entry = entries.begin, index = 0; entry < entries.end; ++entry) {
        while (list.keys[index] < bias->keys[entry]) ++index;
        if (list.keys[index] == bias->keys[entry]) scores[index] += convert<T>(bias->values[entry]);
      }
    }
    if (!problem_.plan->alibi) return;
    const Slope row = slope_of(*problem_.plan->alibi, block_.batch(), lane);
    for (Index index = 0; index < list.count; ++index) {
      scores[index] -=
          static_cast<T>(row.slope) * static_cast<T>(std::abs(row.anchor - list.keys[index]));
    }
  }

  const Problem& problem_;
  const Block& block_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
