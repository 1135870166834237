// Exact attention, forward and backward. Bad arguments throw std::invalid_argument before anything
// is written; memory that can't be had throws std::bad_alloc.
#pragma once

#include <maskwise/plan.h>
#include <maskwise/runtime.h>
#include <maskwise/view.h>

#include <cstdint>
#include <optional>

namespace maskwise {

struct Inputs {
  ConstView q;
  ConstView k;  ///< Its heads divide q's. A batch of one serves every batch row.
  ConstView v;
  std::optional<ConstView> bias{};   ///< Any float type; broadcasts to [B, H, Lq, Lk].
  std::optional<ConstView> sinks{};  ///< Any float type; [H].
};

struct Options {
  Layout layout = Layout::kBhsd;
  std::optional<double> scale{};    ///< 1 / sqrt(head size) if missing.
  std::optional<double> softcap{};  ///< c * tanh(score / c), before bias and mask.
  double dropout = 0.0;
  std::uint64_t seed = 0;
  Runtime runtime{};
  /// Replaces `seed`, and is read where the call runs: one 64-bit integer, or its two halves.
  std::optional<ConstView> seed_array{};
  /// int32 [B] and [H], on q's device: the numbers that dropout knows each batch row and head by,
  /// in place of 0, 1, 2... A part of a larger call passes its own. Equal numbers drop equal pairs.
  std::optional<ConstView> dropout_batch_ids{};
  std::optional<ConstView> dropout_head_ids{};
};

// The "sum type" below is float64 for float64 inputs and float32 for all others.

struct Outputs {
  View out;                          ///< As q, with v's head size.
  std::optional<View> lse{};         ///< Sum type; [B, H, Lq], or [H, T] for Layout::kThd.
  std::optional<View> statistics{};  ///< Sum type; [B, H, Lq, 2]. Backward needs it.
};

/// Returns the plan that it ran, which spares the matching `backward` the planning. Unlike the
/// result of `plan`, it takes the bias into account and may point into a float mask's array.
Plan forward(const Inputs& inputs, const MaskOrPlan& mask, const Options& options,
             const Outputs& outputs);

/// What forward wrote, and the gradients that arrive at its results.
struct Upstream {
  ConstView out;
  ConstView statistics;
  ConstView out_gradient;
  std::optional<ConstView> lse_gradient{};
};

/// All are overwritten. Those of k and v have q's batch size.
struct Gradients {
  View q;
  View k;
  View v;
  std::optional<View> bias{};   ///< Sum type; the bias's shape, row-major.
  std::optional<View> sinks{};  ///< Sum type; [H].
};

/// `inputs` and `options` are those of the forward call.
void backward(const Inputs& inputs, const MaskOrPlan& mask, const Options& options,
              const Upstream& upstream, const Gradients& gradients);

}  // namespace maskwise
