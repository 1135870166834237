// What every kernel does with one query: its state, its dropout, its biases and its results.
#pragma once

#include <numbers>

#include "cuda/kernels.h"
#include "plan/gpu/reading.h"

namespace maskwise::detail::gpu {

/// exp(x * scale).
template <class T>
MASKWISE_DEVICE T exp_of(T x, T scale = 1) {
  if constexpr (std::is_same_v<T, float>) {
    return quick_exp2(x * (scale * std::numbers::log2e_v<float>));
  } else {
    return std::exp(x * scale);
  }
}

template <class T>
MASKWISE_DEVICE T weight_of(T score, const RowState<T>& state) {
  const T exponent = ((score - state.largest) * std::numbers::log2e_v<T>)-state.log2_total;
  if constexpr (std::is_same_v<T, float>) {
    return quick_exp2(exponent);
  } else {
    return std::exp2(exponent);
  }
}

/// Leaves the fields of the backward pass as those of a row without weights.
template <class T>
MASKWISE_DEVICE RowState<T> state_of(const Call& call, RowId row) {
  RowState<T> state{kInfinity<T>, 0, 0, 0, 0, {}};
  if (row.query >= call.shape.queries) return state;
  const PlanView& plan = call.plan;
  if (call.drops) {
    const std::uint32_t* halves = call.seed_halves;
    const std::uint64_t seed =
        halves != nullptr ? halves[0] | (std::uint64_t{halves[1]} << 32U) : call.seed;
    state.hash =
        hash_row(seed, id_of(row.batch, call.batch_ids), id_of(row.head, call.head_ids),
                 plan.query_positions != nullptr ? plan.query_positions[row.query] : row.query);
  }
  if (plan.slopes) state.slope = plan.slopes.row(row.batch, row.head, 0).get<T>(0);
  if (plan.anchors != nullptr) state.anchor = plan.anchors[plan.anchor_grid.index(row)];
  return state;
}

MASKWISE_DEVICE Key rank_of(const PlanView& plan, Index batch, Key key) {
  if (plan.ranks == nullptr) return key;
  return plan.ranks[(batch * plan.ranks_step) + smaller(key, plan.keys - 1)];
}

/// That of a hidden pair may wrap around.
MASKWISE_DEVICE Key distance_of(Key rank, Index anchor) {
  return static_cast<Key>(static_cast<std::uint32_t>(rank) - static_cast<std::uint32_t>(anchor));
}

/// A row of a table, or of its gradient.
template <class T>
struct TableRow {
  MASKWISE_DEVICE TableRow(const Tensor& table, Index batch, Index head)
      : reach(static_cast<Key>(table.shape[3] / 2)),
        middle(reinterpret_cast<T*>(address_of(table, {batch, head, 0})) + reach) {}

  MASKWISE_DEVICE T& at(Key distance) const {
    return middle[larger(-reach, smaller(distance, reach))];
  }

  Key reach;
  T* middle;  // Null if there is no table.
};

template <class T>
MASKWISE_DEVICE T alibi_bias(const RowState<T>& state, Key rank) {
  return -state.slope * std::abs(static_cast<T>(distance_of(rank, state.anchor)));
}

template <class T>
MASKWISE_DEVICE T bias_by_distance(const TableRow<T>& table, const RowState<T>& state, Key rank) {
  return table.middle != nullptr ? table.at(distance_of(rank, state.anchor))
                                 : alibi_bias(state, rank);
}

template <class T>
MASKWISE_DEVICE const RowState<T>* states_from(const Backward& pass, RowId row) {
  return reinterpret_cast<const RowState<T>*>(address_of(pass.states, row));
}

MASKWISE_DEVICE std::uint32_t hash_of_key(const PlanView& plan, Key key) {
  if (plan.key_positions != nullptr) key = plan.key_positions[smaller(key, plan.keys - 1)];
  return hash_key(static_cast<std::uint32_t>(key));
}

MASKWISE_DEVICE bool is_kept(const Call& call, RowHash row, std::uint32_t key_hash) {
  return static_cast<std::int32_t>(hash_pair(row.offset, row.multiplier, key_hash)) >
         static_cast<std::int32_t>(call.dropout_threshold);
}

/// Returns the capped score, and gives the cap's derivative there.
template <class T>
MASKWISE_DEVICE T cap_score(const Call& call, T score, T& slope) {
  const T squashed = std::tanh(score * call.inverse_softcap.as<T>());
  slope = 1 - (squashed * squashed);
  return times(squashed, call.softcap.as<T>());
}

/// Calls `use(array)` for the arrays that are added to the scores of a block.
template <class Use>
MASKWISE_DEVICE void for_each_bias(const PlanView& plan, bool is_biased, const Use& use) {
  const int floats = is_biased ? plan.formula.floats.count : 0;
  MASKWISE_UNROLLED_BY(1)
  for (int index = 0; index < floats + plan.biases.count; ++index) {
    use(index < floats ? plan.formula.floats.items[index] : plan.biases.items[index - floats]);
  }
}

template <class T>
MASKWISE_DEVICE T listed_bias(const Listed& bias, RowId row, Key key) {
  const Index number = bias.grid.index(row);
  const Index end = bias.starts[number + 1];
  const Index at = first_not_before(bias.starts[number], end,
                                    [&](Index entry) { return bias.keys[entry] < key; });
  return at < end && bias.keys[at] == key ? convert<T>(bias.values[at]) : 0;
}

MASKWISE_DEVICE bool is_sparse(const Call& call, const BlockSummary& block) {
  return block.density < call.sparse_below;
}

/// Joins the sink to a row's softmax, and returns the factor for its sums. One of the threads that
/// share the row `writes` its statistics, at `place`.
template <class T>
MASKWISE_DEVICE T finish_row(const Forward& pass, RowId row, RowId place, T largest, T total,
                             bool writes) {
  const Call& call = pass.call;
  const RowSummary summary = summary_of(call.plan, row);
  T factor = call.keep_scale.as<T>();
  if (summary.begin == summary.end) {
    largest = 0;
  } else if (call.sinks) {
    const T sink = call.sinks.row(0, 0, 0).get<T>(row.head);
    const T shrink = exp_of(largest - larger(largest, sink));
    largest = larger(largest, sink);
    total = (total * shrink) + exp_of(sink - largest);
    factor *= shrink;
  }
  if (writes && pass.lse)
    pass.lse.row(place.batch, place.head, place.query).at<T>(0) = largest + std::log(total);
  if (writes && pass.statistics) {
    const Row statistics = pass.statistics.row(place.batch, place.head, place.query);
    statistics.at<T>(0) = largest;
    statistics.at<T>(1) = total;
  }
  return total == 0 ? 0 : factor / total;
}

/// Calls `use` with a value of a tensor's type, which is one of those whose sums are kept in T.
template <class T, class Use>
MASKWISE_DEVICE void with_stored_type(const Tensor& tensor, const Use& use) {
  with_float_type(tensor.dtype, [&]<class Stored>(Stored) {
    if constexpr ((sizeof(Stored) == 8) == (sizeof(T) == 8)) use(Stored{});
  });
}

/// Calls `use` with a value of the type that a call's sums are kept in.
template <class Use>
void with_sum_type(DType dtype, const Use& use) {
  dtype == DType::kFloat64 ? use(0.0) : use(0.0F);
}

}  // namespace maskwise::detail::gpu
