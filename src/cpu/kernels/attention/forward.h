// The forward pass over one block: an online softmax fed by tiles, then by key lists.
#pragma once

#include <cmath>
#include <utility>

#include "base/parallel.h"
#include "cpu/kernels/attention/dropout.h"
#include "cpu/kernels/attention/scores.h"
#include "cpu/kernels/tiles/operands.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// For each lane of a block, over the keys so far: the largest score, the sum of the weights
/// exp(score - largest), and the sum of the weighted values.
template <class T>
struct Softmax {
  T* largest;
  T* total;
  Matrix<T> values;

  /// Lays them out in `forward_part_size` elements.
  static Softmax in(T* memory, Index lanes, Index value_size) {
    return {memory, memory + lanes, {memory + (2 * lanes), padded(value_size)}};
  }
};

template <class Arithmetic>
class Forward {
  using T = typename Arithmetic::Sum;
  using V = Vec<T>;

 public:
  /// The lanes of one register tile, and at least a strip.
  static constexpr Index kPanel = std::max(kStripRows, kTileVectors* V::kLanes);

  static void run(const Problem& problem, const ForwardTensors& tensors, const ForwardTask& task,
                  Arithmetic arithmetic) {
    const Index features = problem.head_size() + problem.value_size();
    const Section& all = task.section;
    Section section =
        task.part != nullptr ? all : block_of(problem, all, all.strips.begin, features);
    do {
      Scratch scratch;
      Block block(problem, section, overlap(task.keys, keys_of(section)));
      const Index size = forward_part_size(section.strips.size(), problem.value_size());
      T* memory = task.part != nullptr ? reinterpret_cast<T*>(task.part) : scratch.take<T>(size);
      const Softmax<T> softmax = Softmax<T>::in(memory, block.lanes(), problem.value_size());
      const Section next = block_of(problem, all, section.strips.end, features);

      Forward forward(scratch, problem, block, softmax);
      if (!next.strips.empty()) forward.lookahead_.want(problem.q, problem, next);
      forward.lookahead_.want(tensors.out, problem, section);
      forward.attend(arithmetic, task.part == nullptr ? &tensors : nullptr);
      section = next;
    } while (!section.strips.empty());
  }

  static void join(const Problem& problem, const ForwardTensors& tensors,
                   std::span<const ForwardTask> tasks) {
    const Block block(problem, tasks[0].section, {});
    const auto part_of = [&](const ForwardTask& task) {
      return Softmax<T>::in(reinterpret_cast<T*>(task.part), block.lanes(), problem.value_size());
    };
    const Softmax<T> all = part_of(tasks[0]);
    for (const ForwardTask& task : tasks.subspan(1)) {
      const Softmax<T> part = part_of(task);
      for (Index lane = 0; lane < block.lanes(); ++lane) {
        if (!block.lane(lane).sees_keys()) continue;
        const T largest = std::max(all.largest[lane], part.largest[lane]);
        const T kept = exp_of(all.largest[lane] - largest);
        const T added = exp_of(part.largest[lane] - largest);
        all.largest[lane] = largest;
        all.total[lane] = (kept * all.total[lane]) + (added * part.total[lane]);
        for (Index feature = 0; feature < problem.value_size(); feature += V::kLanes) {
          T* sum = all.values[lane] + feature;
          fma(V(kept), V::load(sum), V(added) * V::load(part.values[lane] + feature)).store(sum);
        }
      }
    }
    finish(problem, block, all, tensors, [&](Index lane) { return all.values.from(lane); });
  }

 private:
  // A multiple of the rows of every register tile. Its scores take half of a 48 KiB L1 cache with
  // AVX-512, and less with narrower vectors.
  static constexpr Index kKeyTile = kMaxTileKeys;
  using Scores = TileScores<T, kPanel, kKeyTile>;

  Forward(Scratch& scratch, const Problem& problem, Block& block, const Softmax<T>& softmax)
      : scratch_(scratch),
        problem_(problem),
        block_(block),
        softmax_(softmax),
        dropout_(problem, block),
        lookahead_(Lookahead::pace_for(block.lanes())) {
    for (Index lane = 0; lane < block.lanes(); lane += V::kLanes) {
      V(kLowest<T>).store(softmax.largest + lane);
      V(0).store(softmax.total + lane);
    }
  }

  T scale() const { return static_cast<T>(problem_.scale); }

  /// Writes the results to `tensors`, or if that is null leaves the sums unfinished.
  void attend(Arithmetic arithmetic, const ForwardTensors* tensors) {
    const Index size = problem_.value_size();
    Panels<T, kPanel> output(scratch_, block_.has_tiles() ? block_.lanes() : 0, size);
    if (block_.has_tiles()) attend_to_tiles(arithmetic, output);
    if (tensors != nullptr && block_.row_density() == 0) {
      const Matrix<T> rows = take_rows<T>(scratch_, kStripRows, size);
      finish(problem_, block_, softmax_, *tensors,
             [&](Index lane) { return output.write_strip(lane, rows); });
      return;
    }
    if (block_.has_tiles()) {
      output.write(softmax_.values);
    } else {
      clear(softmax_.values.data, block_.used_lanes() * softmax_.values.stride);
    }
    if (block_.row_density() > 0) attend_to_lists();
    if (tensors == nullptr) return;
    finish(problem_, block_, softmax_, *tensors,
           [&](Index lane) { return softmax_.values.from(lane); });
  }

  void attend_to_tiles(Arithmetic arithmetic, Panels<T, kPanel>& output) {
    constexpr Tiling kTiling{.panel_strips = kPanel / kStripRows, .vector_lanes = V::kLanes};
    const Site site{scratch_, block_, lookahead_, kKeyTile};
    const typename Arithmetic::template Lanes<kPanel> queries(arithmetic, site, problem_.q,
                                                              scale());
    typename Arithmetic::Keys k(arithmetic, site, problem_.k, {.dots = true});
    typename Arithmetic::Keys v(arithmetic, site, problem_.v, {.sums = true});
    const Scores scorer(scratch_, problem_, block_);
    const Matrix<T> scores = Scores::take_tile(scratch_);
    TileBits bits(scratch_, problem_.plan->sets, block_);
    alignas(64) T rescale[kPanel];
    alignas(64) std::uint32_t key_hashes[kKeyTile];

    for (Range next = block_.next_tile_keys({}, kKeyTile); !next.empty();) {
      const Range keys = std::exchange(next, block_.next_tile_keys(next, kKeyTile));
      allow_interruption();
      lookahead_.want_keys(problem_, block_, next);
      k.load(keys);
      v.load(keys);
      bits.move_to(keys);
      if (dropout_.is_on()) dropout_.hash_keys(keys, key_hashes);
      for (const Tile& tile : block_.tiles(keys, kTiling)) {
        const Visibility<T> visibility(bits, tile);
        k.dot(tile, queries, scores);
        scorer.complete(tile, scores);
        visibility.hide(-kInfinity<T>, scores);
        weigh(tile, scores, rescale);
        if (dropout_.is_on()) drop(tile, key_hashes + (tile.keys.begin - keys.begin), scores);
        v.add_weighted(visibility, scores, output, rescale);
      }
    }
  }

  /// Turns scores into weights, and writes the factor by which each lane's earlier sums shrink.
  MASKWISE_NOINLINE void weigh(const Tile& tile, Matrix<T> scores, T* rescale) const {
    const Index keys = tile.keys.size();
    for (Index lane = 0; lane < tile.lanes.size(); lane += V::kLanes) {
      const Matrix<T> column{scores.data + lane, Panels<T, kPanel>::kStride};
      T* largest_so_far = softmax_.largest + tile.lanes.begin + lane;
      T* total_so_far = softmax_.total + tile.lanes.begin + lane;

      // Four maxima at once hide the instruction's latency.
      const V before = V::load(largest_so_far);
      V tops[4] = {before, before, before, before};
      Index key = 0;
      for (; key + 4 <= keys; key += 4) {
        MASKWISE_UNROLL
        for (int turn = 0; turn < 4; ++turn)
          tops[turn] = max(V::load(column[key + turn]), tops[turn]);
      }
      for (; key < keys; ++key) tops[0] = max(V::load(column[key]), tops[0]);
      const V largest = max(max(tops[0], tops[1]), max(tops[2], tops[3]));

      V total(0);
      for (key = 0; key < keys; ++key) {
        const V weight = exp(V::load(column[key]) - largest);
        weight.store(column[key]);
        total = total + weight;
      }
      const V shrink = exp(before - largest);
      shrink.store(rescale + lane);
      largest.store(largest_so_far);
      fma(V::load(total_so_far), shrink, total).store(total_so_far);
    }
  }

  void drop(const Tile& tile, const std::uint32_t* key_hashes, Matrix<T> weights) const {
    const Index keys = tile.keys.size();
    for (Index lane = 0; lane < tile.lanes.size(); lane += V::kLanes) {
      const auto rows = dropout_.lanes_from(tile.lanes.begin + lane);
      for (Index key = 0; key < keys; ++key) {
        T* weight = weights[key] + lane;
        select(rows.kept(Words(key_hashes[key])), V::load(weight), V(0)).store(weight);
      }
    }
  }

  void attend_to_lists() {
    Turns turns(scratch_, problem_.plan->sets, block_);
    KeyRows<T> k(scratch_, problem_.k, block_);
    KeyRows<T> v(scratch_, problem_.v, block_);
    const ListScores<T> scorer(problem_, block_);
    T* scores = scratch_.take<T>(Turns::kCapacity);
    T* rescale = scratch_.take<T>(Turns::kCapacity / kRowPadding);
    alignas(64) T queries[kMostTwins][kChunkFeatures];
    const auto query_of = [&](Index index, Range features, std::size_t twin) {
      const Lane& lane = block_.lane(index);
      load_row(problem_.q.row(block_.batch(), lane.head, lane.query).part(features), queries[twin],
               scale());
      return queries[twin];
    };
    turns.for_each<T>(std::max(problem_.head_size(), problem_.value_size()), [&](const Turn& turn) {
      k.fetch(turn);
      v.fetch(turn);
      k.dot(turn, query_of, scores);
      for (T* factor = rescale; const KeyList& list : turn.lists) {
        scorer.complete(list, scores + list.start);
        lookahead_.advance_by_lines(kLinesPerList);
        *factor++ = weigh(list, scores + list.start);
      }
      v.add_weighted(turn, scores, rescale, softmax_.values);
    });
  }

  /// Turns scores into weights, dropped ones 0, and returns the factor for the earlier sums.
  T weigh(const KeyList& list, T* scores) const {
    const Index count = list.count;
    const T before = softmax_.largest[list.lane];
    T* last = scores + ((count - 1) & -V::kLanes);
    V(-kInfinity<T>).store_where(lanes_from<T>(scores + count - last), last);
    V tops(before);
    for (Index index = 0; index < count; index += V::kLanes)
      tops = max(V::load(scores + index), tops);
    const T largest = max_of(tops);

    V total(0);
    for (Index index = 0; index < count; index += V::kLanes) {
      V weight = exp(V::load(scores + index) - V(largest));
      total = total + weight;
      if (dropout_.is_on()) {
        weight = select(dropout_.lane(list.lane).kept(dropout_.hash_keys(list.keys + index)),
                        weight, V(0));
      }
      weight.store(scores + index);
    }
    const T shrink = exp_of(before - largest);
    softmax_.largest[list.lane] = largest;
    softmax_.total[list.lane] = (softmax_.total[list.lane] * shrink) + sum_of(total);
    return shrink;
  }

  /// `strip_values(lane)` gives the sums of the strip that begins at that lane.
  template <class StripValues>
  static void finish(const Problem& problem, const Block& block, const Softmax<T>& softmax,
                     const ForwardTensors& tensors, const StripValues& strip_values) {
    Matrix<T> values{};
    const auto keep_scale = static_cast<T>(problem.keep_scale());
    for (Index index = 0; index < block.used_lanes(); ++index) {
      if (index % kStripRows == 0) values = strip_values(index);
      const Lane& lane = block.lane(index);
      if (!lane.sees_keys()) continue;
      T largest = softmax.largest[index];
      T total = softmax.total[index];
      T factor = keep_scale;
      if (problem.sinks) {
        const T sink = convert<T>(sink_of(problem, lane.head));
        const T shrink = exp_of(largest - std::max(largest, sink));
        largest = std::max(largest, sink);
        total = (total * shrink) + exp_of(sink - largest);
        factor *= shrink;
      }
      const auto row_of = [&](const Tensor& tensor) {
        return tensor.row(block.batch(), lane.head, lane.query);
      };
      // The total is 0 only if every score was -inf.
      store_row(values[index % kStripRows], row_of(tensors.out), total == 0 ? 0 : factor / total);
      if (tensors.lse)
        row_of(tensors.lse).template at<T>(0) = largest + static_cast<T>(std::log(double{total}));
      if (tensors.statistics) {
        row_of(tensors.statistics).template at<T>(0) = largest;
        row_of(tensors.statistics).template at<T>(1) = total;
      }
    }
    block.fill_blind_rows(tensors.out);
    block.fill_blind_rows(tensors.lse, -kInfinity<double>);
    block.fill_blind_rows(tensors.statistics);
  }

  Scratch& scratch_;
  const Problem& problem_;
  Block& block_;
  Softmax<T> softmax_;
  Dropout<T> dropout_;
  Lookahead lookahead_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
