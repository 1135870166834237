// A checked call, as a back end receives it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/tensor.h"
#include "plan/plan_data.h"

namespace maskwise::detail {

struct Problem {
  Shape shape;
  int device = kHost;
  Index key_heads = 0;
  Tensor q, k, v;
  Tensor sinks;                // Optional; [1, 1, 1, H].
  std::vector<Tensor> biases;  // The plan's and the call's.
  Tensor table;  // Optional; [B, H, 1, 2 R + 1]. It is the call's bias, if the plan takes a table.
  std::vector<const ListedEntries*> listed_biases;
  double scale = 1;
  double softcap = 0;  // 0 for none.
  double dropout = 0;
  std::uint64_t seed = 0;
  const std::uint32_t* seed_halves = nullptr;  // On a GPU. If not null, they replace `seed`.
  // On q's device. If not null, dropout hashes these in place of the batch row and the head.
  const std::int32_t* batch_ids = nullptr;
  const std::int32_t* head_ids = nullptr;
  const PlanData* plan = nullptr;

  Index head_size() const { return q.shape[3]; }
  Index value_size() const { return v.shape[3]; }
  /// The query heads that share a key head.
  Index group() const { return key_heads == 0 ? 0 : shape.heads / key_heads; }
  /// What dropout multiplies the kept pairs by.
  double keep_scale() const { return dropout < 1 ? 1 / (1 - dropout) : 0; }
};

struct ForwardTensors {
  Tensor out;
  Tensor lse;  // Optional; [B, H, Lq, 1].
  // Optional; [B, H, Lq, 2]: each row's largest score, and its sum of exp(score - largest). They
  // are kept apart because their log-sum-exp loses the sum beside a huge score.
  Tensor statistics;
};

struct BackwardTensors {
  Tensor out, statistics, out_gradient;
  Tensor lse_gradient;  // Optional.
  Tensor q_gradient, k_gradient, v_gradient;
  Tensor bias_gradient, sinks_gradient;  // Optional.
};

}  // namespace maskwise::detail
