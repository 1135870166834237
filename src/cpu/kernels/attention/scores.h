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
        bias_rows_(take_rows<T>(scratch, kStripRows, kMostKeys + kRowPadding)),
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
      add_rows(tile, scores, [&](const Lane& lane, T* row) {
        load_row(bias.row(block_.batch(), lane.head, lane.query).part(tile.keys), row);
      });
    }
    for (const ListedEntries* bias : problem_.listed_biases) add_bias(*bias, tile, scores);
    if (problem_.table) {
      add_rows(tile, scores,
               [&](const Lane& lane, T* row) { load_from_table(lane, tile.keys, row); });
    } else if (problem_.plan->distances) {
      add_slopes(tile, scores);
    }
  }

 private:
  void add_slopes(const Tile& tile, Matrix<T> scores) const {
    // Ranks in a tile may lie far apart, and only small differences are exact as floats.
    if (Ruler(problem_, block_.batch(), block_.lane(tile.lanes.begin)).ranks != nullptr) {
      add_rows(tile, scores, [&](const Lane& lane, T* row) {
        const Ruler ruler(problem_, block_.batch(), lane);
        for (Index key = tile.keys.begin; key < tile.keys.end; ++key)
          *row++ = static_cast<T>(-ruler.slope) * static_cast<T>(std::abs(ruler.distance(key)));
      });
      return;
    }
    for (Index first = 0; first < tile.lanes.size(); first += V::kLanes) {
      T slopes[V::kLanes];
      T distances[V::kLanes];
      for (Index index = 0; index < V::kLanes; ++index) {
        const Ruler ruler(problem_, block_.batch(), block_.lane(tile.lanes.begin + first + index));
        slopes[index] = static_cast<T>(-ruler.slope);
        distances[index] = static_cast<T>(-ruler.distance(tile.keys.begin));
      }
      for (Index key = 0; key < tile.keys.size(); ++key) {
        const V distance = V::load(distances) - V(static_cast<T>(key));
        T* score = scores[key] + first;
        fma(V::load(slopes), max(distance, V(0) - distance), V::load(score)).store(score);
      }
    }
  }

  /// The problem's table has the sum type, and kRowPadding entries to spare after its last row.
  void load_from_table(const Lane& lane, Range keys, T* row) const {
    const Ruler ruler(problem_, block_.batch(), lane);
    const Index entries = problem_.table.shape[3];
    const T* table = &problem_.table.row(block_.batch(), lane.head, 0).template at<T>(0);
    if (ruler.ranks != nullptr) {
      for (Index key = keys.begin; key < keys.end; ++key) *row++ = table[ruler.entry(key, entries)];
      return;
    }
    const Range inside = ruler.inside(keys, entries);
    const T* from = table + ruler.entry(keys.begin + inside.begin, entries);
    for (Index key = 0; key < inside.begin; key += V::kLanes) V(table[0]).store(row + key);
    for (Index key = 0; key < inside.size(); key += V::kLanes)
      V::load(from + key).store(row + inside.begin + key);
    for (Index key = inside.end; key < keys.size(); key += V::kLanes)
      V(table[entries - 1]).store(row + key);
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

  /// `load(lane, row)` writes a lane's bias for the tile's keys, and at most a vector more.
  template <class Load>
  void add_rows(const Tile& tile, Matrix<T> scores, const Load& load) const {
    const Index keys = tile.keys.size();
    for (Index first = 0; first < tile.lanes.size(); first += V::kLanes) {
      for (Index index = 0; index < V::kLanes; ++index) {
        const Lane& lane = block_.lane(tile.lanes.begin + first + index);
        lane.sees_keys() ? load(lane, bias_rows_[index]) : clear(bias_rows_[index], padded(keys));
      }
      transpose(bias_rows_, V::kLanes, keys, bias_lanes_);
      for (Index key = 0; key < keys; ++key) {
        (V::load(scores[key] + first) + V::load(bias_lanes_[key])).store(scores[key] + first);
      }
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
    if (!problem_.plan->distances) return;
    const Ruler ruler(problem_, block_.batch(), lane);
    const Row table = problem_.table.row(block_.batch(), lane.head, 0);
    for (Index index = 0; index < list.count; ++index) {
      const Key key = list.keys[index];
      scores[index] += problem_.table ? table.at<T>(ruler.entry(key, table.size))
                                      : static_cast<T>(-ruler.slope) *
                                            static_cast<T>(std::abs(ruler.distance(key)));
    }
  }

  const Problem& problem_;
  const Block& block_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
