// The dropout pattern of a block, a vector at a time.
#pragma once

#include <numeric>

#include "base/dropout.h"
#include "cpu/kernels/common/matrix.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

template <class T>
class Dropout {
  using V = Vec<T>;

 public:
  /// Tells which pairs of some rows are kept.
  struct Rows {
    Words offsets;
    Words multipliers;
    Words threshold;

    typename V::Condition kept(Words key_hashes) const {
      return V::greater(hash_pair(offsets, multipliers, key_hashes), threshold);
    }
  };

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): nothing is read without dropout.
  Dropout(const Problem& problem, const Block& block)
      : is_on_(problem.dropout > 0),
        threshold_(dropout_threshold(problem.dropout)),
        key_positions_(problem.plan->key_positions) {
    const std::span<const Key> positions = problem.plan->query_positions;
    for (Index index = 0; is_on_ && index < block.lanes(); ++index) {
      const Lane& lane = block.lane(index);
      const Index query = positions.empty() ? lane.query : positions[lane.query];
      const RowHash hash = hash_row(problem.seed, id_of(block.batch(), problem.batch_ids),
                                    id_of(lane.head, problem.head_ids), query);
      offsets_[index] = hash.offset;
      multipliers_[index] = hash.multiplier;
    }
  }

  bool is_on() const { return is_on_; }

  /// A vector of lanes, for one key at a time.
  Rows lanes_from(Index lane) const {
    return {V::load_words(offsets_ + lane), V::load_words(multipliers_ + lane), Words(threshold_)};
  }

  /// One lane, for a vector of keys at a time.
  Rows lane(Index lane) const {
    return {Words(offsets_[lane]), Words(multipliers_[lane]), Words(threshold_)};
  }

  void hash_keys(Range keys, std::uint32_t* hashes) const {
    if (key_positions_.empty()) {
      std::iota(hashes, hashes + keys.size(), static_cast<std::uint32_t>(keys.begin));
    } else {
      std::copy_n(key_positions_.begin() + keys.begin, keys.size(), hashes);
    }
    for (Index key = 0; key < keys.size(); ++key) hashes[key] = hash_key(hashes[key]);
  }

  Words hash_keys(const Key* keys) const {
    Key positions[V::kLanes];
    if (!key_positions_.empty()) {
      for (Index lane = 0; lane < V::kLanes; ++lane) positions[lane] = key_positions_[keys[lane]];
      keys = positions;
    }
    return hash_key(V::load_words(reinterpret_cast<const std::uint32_t*>(keys)));
  }

 private:
  bool is_on_;
  std::uint32_t threshold_;
  std::span<const Key> key_positions_;
  alignas(64) std::uint32_t offsets_[kMaxBlockLanes];
  alignas(64) std::uint32_t multipliers_[kMaxBlockLanes];
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
