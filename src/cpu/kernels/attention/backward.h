// The backward pass over one block.
//
// With w = exp(score - largest), g = the output's gradient / total, and delta = g . output:
//   dV += w g      dS = w (g . v - delta)      dK += dS q      dQ += dS k
// Dividing the gradient by the row's total, and not each weight, saves a multiplication a pair.
#pragma once

#include <utility>

#include "base/parallel.h"
#include "cpu/kernels/attention/dropout.h"
#include "cpu/kernels/attention/scores.h"
#include "cpu/kernels/tiles/operands.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

/// Sums for the gradients of a range of keys.
template <class T>
struct KeySums {
  Range keys;
  Matrix<T> k;  // Row 0 is key `keys.begin`.
  Matrix<T> v;

  /// Lays them out in `backward_part_size` elements.
  static KeySums in(T* memory, Range keys, const Problem& problem) {
    const Matrix<T> k{memory, key_sum_stride(problem.head_size())};
    return {keys, k, {k[keys.size()], key_sum_stride(problem.value_size())}};
  }
};

template <class Arithmetic>
class BlockBackward {
  using T = typename Arithmetic::Sum;
  using V = Vec<T>;

 public:
  static void run(const Problem& problem, const BackwardTensors& tensors, const BackwardTask& task,
                  Block& block, const KeySums<T>& sums, Lookahead& lookahead,
                  Arithmetic arithmetic) {
    Scratch scratch;
    BlockBackward backward(scratch, problem, tensors, task, block, sums, lookahead);
    backward.load_gradients();
    backward.work_through_tiles(arithmetic);
    backward.work_through_lists();
    backward.write_query_gradients();
  }

 private:
  // The lanes are the depth of the products for dK and dV, which must be long beside the loads and
  // stores of their sums.
  static constexpr Index kPanel = kMaxTileLanes;
  // Two tiles of this many keys, the weights and their gradients, stay in the L1 cache.
  static constexpr Index kKeyTile = 48;
  using Scores = TileScores<T, kPanel, kKeyTile>;

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): load_gradients fills the lanes in use.
  BlockBackward(Scratch& scratch, const Problem& problem, const BackwardTensors& tensors,
                const BackwardTask& task, Block& block, const KeySums<T>& sums,
                Lookahead& lookahead)
      : scratch_(scratch),
        problem_(problem),
        tensors_(tensors),
        task_(task),
        block_(block),
        sums_(sums),
        lookahead_(lookahead),
        queries_(load(problem.q, static_cast<T>(problem.scale))),
        gradients_(load(tensors.out_gradient, 1)),
        query_sums_(take_rows<T>(scratch, block.lanes(), problem.head_size())),
        dropout_(problem, block) {}

  Index lanes_to_fill() const { return block_.has_tiles() ? block_.lanes() : block_.used_lanes(); }

  Matrix<T> load(const Tensor& tensor, T factor) const {
    return load_lanes(block_, {0, lanes_to_fill()}, tensor, factor,
                      take_rows<T>(scratch_, block_.lanes(), tensor.shape[3]));
  }

  Row row_of(const Tensor& tensor, const Lane& lane) const {
    return tensor.row(block_.batch(), lane.head, lane.query);
  }

  Index head_in_group(const Lane& lane) const {
    return lane.head - (block_.key_head() * problem_.group());
  }

  void load_gradients() {
    const Index size = problem_.value_size();
    const auto keep_scale = static_cast<T>(problem_.keep_scale());
    T* output = scratch_.take<T>(padded(size));
    T* row_sums = scratch_.take<T>(block_.lanes());
    for (Index index = 0; index < lanes_to_fill(); ++index) {
      const Lane& lane = block_.lane(index);
      largest_[index] = delta_[index] = gradient_factors_[index] = 0;
      query_factors_[index] = static_cast<T>(problem_.scale);
      if (!lane.sees_keys()) continue;
      const Row statistics = row_of(tensors_.statistics, lane);
      const T inverse = statistics.at<T>(1) == 0 ? 0 : 1 / statistics.at<T>(1);
      load_row(row_of(tensors_.out, lane), output);
      gradient_factors_[index] = inverse * keep_scale;
      V products(0);
      // In parts, or a wide head's rounding would grow with its size.
      for (Index first = 0; first < size; first += 16 * V::kLanes) {
        const Index end = std::min(size, first + (16 * V::kLanes));
        V part(0);
        for (Index feature = first; feature < end; feature += V::kLanes) {
          const V gradient = V::load(gradients_[index] + feature);
          part = fma(gradient, V::load(output + feature), part);
          (gradient * V(gradient_factors_[index])).store(gradients_[index] + feature);
        }
        products = products + part;
      }
      const T from_lse =
          tensors_.lse_gradient ? row_of(tensors_.lse_gradient, lane).template at<T>(0) : 0;
      largest_[index] = statistics.at<T>(0);
      delta_[index] = (sum_of(products) - from_lse) * inverse;
      const T to_sink = -sink_weight(index) * delta_[index];
      if (task_.sinks_part != nullptr) task_.sinks_part[head_in_group(lane)] += to_sink;
      row_sums[index] = (inverse == 0 ? 0 : from_lse) - to_sink;
    }
    if (task_.bias_gradient && !has_bias_by_key()) add_to_bias_by_row(row_sums);
  }

  T sink_weight(Index lane) const {
    if (!problem_.sinks) return 0;
    return exp_of(convert<T>(sink_of(problem_, block_.lane(lane).head)) - largest_[lane]);
  }

  bool has_bias_by_key() const { return task_.bias_gradient && task_.bias_gradient.shape[3] > 1; }

  /// A bias that is the same for all keys gets each row's sum of dS. Its terms nearly cancel, so
  /// the sum is not added up but known: what the log-sum-exp gets, less what the sink gets.
  void add_to_bias_by_row(const T* row_sums) const {
    T* entry = nullptr;
    double sum = 0;
    for (Index index = 0; index < block_.lanes(); ++index) {
      if (!block_.lane(index).sees_keys()) continue;
      T* next = &bias_gradient_of(block_.lane(index)).template at<T>(0);
      if (std::exchange(entry, next) != next) sum = *entry;
      sum += row_sums[index];
      *entry = static_cast<T>(sum);
    }
  }

  void work_through_tiles(Arithmetic arithmetic) {
    if (!block_.has_tiles()) {
      clear(query_sums_.data, block_.used_lanes() * query_sums_.stride);
      return;
    }
    constexpr Tiling kTiling{.panel_strips = kPanel / kStripRows, .vector_lanes = V::kLanes};
    using Lanes = typename Arithmetic::template Lanes<kPanel>;
    const Site site{scratch_, block_, lookahead_, kKeyTile};
    const Lanes queries(arithmetic, site, {problem_.q, query_factors_, queries_});
    const Lanes gradients(arithmetic, site, {tensors_.out_gradient, gradient_factors_, gradients_});
    typename Arithmetic::Keys k(arithmetic, site, problem_.k, {.dots = true, .sums = true});
    typename Arithmetic::Keys v(arithmetic, site, problem_.v, {.dots = true});
    const Scores scorer(scratch_, problem_, block_);
    const Matrix<T> weights = Scores::take_tile(scratch_);
    const Matrix<T> slopes = Scores::take_tile(scratch_);
    const Matrix<T> score_gradients = Scores::take_tile(scratch_);
    const Matrix<T> bias_rows = take_rows<T>(scratch_, V::kLanes, kKeyTile + kRowPadding);
    TileBits bits(scratch_, problem_.plan->sets, block_);
    Panels<T, kPanel> query_sums(scratch_, block_.lanes(), problem_.head_size());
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
        const Index skipped = tile.keys.begin - keys.begin;
        const Index sum_row = tile.keys.begin - sums_.keys.begin;
        const Visibility<T> visibility(bits, tile);
        k.dot(tile, queries, weights);
        scorer.complete(tile, weights, slopes);
        v.dot(tile, gradients, score_gradients);
        if (dropout_.is_on()) {
          differentiate<true>(tile, key_hashes + skipped, weights, score_gradients);
        } else {
          differentiate<false>(tile, nullptr, weights, score_gradients);
        }
        visibility.hide(0, weights, score_gradients);
        if (has_bias_by_key()) add_to_bias(tile, score_gradients, bias_rows);
        if (problem_.softcap > 0) {
          visibility.hide(0, slopes);
          for (Index key = 0; key < tile.keys.size(); ++key)
            scale(score_gradients[key], slopes[key], tile.lanes.size());
        }
        gradients.add_weighted(visibility, weights, sums_.v.from(sum_row));
        queries.add_weighted(visibility, score_gradients, sums_.k.from(sum_row));
        k.add_weighted(visibility, score_gradients, query_sums, nullptr);
      }
    }
    query_sums.write(query_sums_);
  }

  /// Turns a vector of scores into weights, and the weights' gradients into the scores'.
  /// `keep(x)` zeroes the dropped lanes of x.
  template <class Keep>
  static MASKWISE_INLINE void differentiate(T* scores, T* gradients, V largest, V delta,
                                            const Keep& keep) {
    const V weight = exp(V::load(scores) - largest);
    (weight * (keep(V::load(gradients)) - delta)).store(gradients);
    keep(weight).store(scores);
  }

  template <bool kDrops>
  MASKWISE_NOINLINE void differentiate(const Tile& tile, const std::uint32_t* key_hashes,
                                       Matrix<T> scores, Matrix<T> gradients) const {
    const Index keys = tile.keys.size();
    for (Index lane = 0; lane < tile.lanes.size(); lane += V::kLanes) {
      const V largest = V::load(largest_ + tile.lanes.begin + lane);
      const V delta = V::load(delta_ + tile.lanes.begin + lane);
      if constexpr (kDrops) {
        const auto rows = dropout_.lanes_from(tile.lanes.begin + lane);
        for (Index key = 0; key < keys; ++key) {
          const auto kept = rows.kept(Words(key_hashes[key]));
          differentiate(scores[key] + lane, gradients[key] + lane, largest, delta,
                        [&](V x) { return select(kept, x, V(0)); });
        }
      } else {
        for (Index key = 0; key < keys; ++key) {
          differentiate(scores[key] + lane, gradients[key] + lane, largest, delta,
                        [](V x) { return x; });
        }
      }
    }
  }

  static void scale(T* values, const T* factors, Index count) {
    for (Index index = 0; index < count; index += V::kLanes) {
      (V::load(values + index) * V::load(factors + index)).store(values + index);
    }
  }

  Row bias_gradient_of(const Lane& lane) const {
    return task_.bias_gradient.row(0, head_in_group(lane), lane.query);
  }

  void add_to_bias(const Tile& tile, Matrix<T> score_gradients, Matrix<T> rows) const {
    const Index keys = tile.keys.size();
    for (Index first = 0; first < tile.lanes.size(); first += V::kLanes) {
      transpose(score_gradients.from(0, first), keys, V::kLanes, rows);
      for (Index index = 0; index < V::kLanes; ++index) {
        const Lane& lane = block_.lane(tile.lanes.begin + first + index);
        if (!lane.sees_keys()) continue;
        const Row sums = bias_gradient_of(lane);
        problem_.table ? add_to_table(lane, tile.keys, rows[index], sums)
                       : add_exactly(rows[index], &sums.at<T>(tile.keys.begin), keys);
      }
    }
  }

  /// Writes nothing past the row's end.
  static void add_exactly(const T* from, T* to, Index count) {
    const Index whole = count - (count % V::kLanes);
    add_row(from, to, whole);
    for (Index index = whole; index < count; ++index) to[index] += from[index];
  }

  static T sum_exactly(const T* from, Index count) {
    if (count == 0) return 0;
    V sums(0);
    for (; count >= V::kLanes; count -= V::kLanes, from += V::kLanes) sums = sums + V::load(from);
    return sum_of(sums + select(lanes_from<T>(count), V(0), V::load(from)));
  }

  void add_to_table(const Lane& lane, Range keys, const T* gradients, const Row& sums) const {
    const Ruler ruler(problem_, block_.batch(), lane);
    if (ruler.ranks != nullptr) {
      for (Index key = keys.begin; key < keys.end; ++key)
        sums.at<T>(ruler.entry(key, sums.size)) += *gradients++;
      return;
    }
    const Range inside = ruler.inside(keys, sums.size);
    sums.at<T>(0) += sum_exactly(gradients, inside.begin);
    add_exactly(gradients + inside.begin,
                &sums.at<T>(ruler.entry(keys.begin + inside.begin, sums.size)), inside.size());
    sums.at<T>(sums.size - 1) += sum_exactly(gradients + inside.end, keys.size() - inside.end);
  }

  void work_through_lists() {
    if (block_.row_density() == 0) return;
    const Index head_size = problem_.head_size();
    const Index value_size = problem_.value_size();
    Turns turns(scratch_, problem_.plan->sets, block_);
    KeyRows<T> k(scratch_, problem_.k, block_);
    KeyRows<T> v(scratch_, problem_.v, block_);
    T* weights = scratch_.take<T>(Turns::kCapacity);
    T* score_gradients = scratch_.take<T>(Turns::kCapacity);
    const auto rows_of = [](Matrix<T> rows) {
      return
          [rows](Index lane, Range features, std::size_t) { return rows[lane] + features.begin; };
    };
    turns.for_each<T>(std::max(head_size, value_size), [&](const Turn& turn) {
      v.fetch(turn);
      k.fetch(turn);
      v.dot(turn, rows_of(gradients_), score_gradients);
      k.dot(turn, rows_of(queries_), weights);
      for (const KeyList& list : turn.lists) {
        lookahead_.advance_by_lines(2 * kLinesPerList);
        differentiate(list, weights + list.start, score_gradients + list.start);
      }
      k.add_weighted(turn, score_gradients, nullptr, query_sums_);
      scatter(turn, weights, gradients_, value_size, sums_.v, sums_.keys.begin);
      scatter(turn, score_gradients, queries_, head_size, sums_.k, sums_.keys.begin);
    });
  }

  /// Turns a list's products into weights, and the weights' gradients into the products'.
  void differentiate(const KeyList& list, T* products, T* gradients) const {
    const Index lane = list.lane;
    alignas(64) T slopes[KeyList::kCapacity];
    ListScores<T>(problem_, block_).complete(list, products, slopes);
    for (Index index = 0; index < list.count; index += V::kLanes) {
      differentiate(
          products + index, gradients + index, V(largest_[lane]), V(delta_[lane]), [&](V x) {
            if (!dropout_.is_on()) return x;
            return select(dropout_.lane(lane).kept(dropout_.hash_keys(list.keys + index)), x, V(0));
          });
    }
    if (has_bias_by_key()) add_to_bias(list, gradients);
    if (problem_.softcap > 0) scale(gradients, slopes, list.count);
  }

  void add_to_bias(const KeyList& list, const T* score_gradients) const {
    const Row sums = bias_gradient_of(block_.lane(list.lane));
    if (problem_.table) {
      const Ruler ruler(problem_, block_.batch(), block_.lane(list.lane));
      for (Index index = 0; index < list.count; ++index)
        sums.at<T>(ruler.entry(list.keys[index], sums.size)) += score_gradients[index];
      return;
    }
    for (Index index = 0; index < list.count; ++index) {
      sums.at<T>(list.keys[index]) += score_gradients[index];
    }
  }

  void write_query_gradients() const {
    for (Index index = 0; index < block_.used_lanes(); ++index) {
      const Lane& lane = block_.lane(index);
      if (lane.sees_keys())
        store_row(query_sums_[index], row_of(tensors_.q_gradient, lane),
                  static_cast<T>(problem_.scale));
    }
    block_.fill_blind_rows(tensors_.q_gradient);
  }

  Scratch& scratch_;
  const Problem& problem_;
  const BackwardTensors& tensors_;
  const BackwardTask& task_;
  Block& block_;
  KeySums<T> sums_;
  Lookahead& lookahead_;
  Matrix<T> queries_;    // Times the scale.
  Matrix<T> gradients_;  // g, times dropout's scale.
  Matrix<T> query_sums_;
  Dropout<T> dropout_;
  alignas(64) T query_factors_[kMaxBlockLanes];
  alignas(64) T gradient_factors_[kMaxBlockLanes];
  alignas(64) T largest_[kMaxBlockLanes];
  alignas(64) T delta_[kMaxBlockLanes];
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
