// One attention call with all its arrays, and running it forward and backward.
#pragma once

#include <optional>

#include "support/array.h"
#include "support/mask_spec.h"

namespace maskwise::test {

struct Dimensions {
  Shape shape{};
  Index key_heads = shape.heads;
  Index head_size = 8;
  Index value_size = head_size;
  DType dtype = DType::kFloat32;
};

struct Call {
  /// Has row-major arrays of seeded random numbers, and no mask.
  explicit Call(const Dimensions& dimensions);

  DType sum_type() const { return q.dtype() == DType::kFloat64 ? q.dtype() : DType::kFloat32; }
  /// The view, on the device that the call runs on. The emulated GPU shares the host's memory.
  View placed(View view) const;
  Inputs inputs() const;
  /// `spec` joined with `float_mask`.
  Mask mask() const;

  Shape shape;
  Array q;
  Array k;
  Array v;
  Array out_gradient;
  std::optional<Array> lse_gradient;  ///< [B, H, Lq, 1].
  std::optional<Array> bias;
  std::optional<Array> sinks;  ///< [1, 1, 1, H].
  MaskSpec spec;
  std::optional<Array> float_mask;
  Options options;
};

/// All that a call writes.
struct Results {
  /// With `random`, the arrays have random strides.
  explicit Results(const Call& call, Random* random = nullptr);

  Outputs outputs(const Call& call) const;
  Upstream upstream(const Call& call) const;
  Gradients gradients(const Call& call) const;
  std::vector<Array> arrays() const;
  /// Every number of every array, for comparing runs bit for bit.
  std::vector<std::uint64_t> bits() const;

  Array out;
  Array lse;
  Array statistics;
  Array q_gradient;
  Array k_gradient;
  Array v_gradient;
  Array bias_gradient;
  Array sinks_gradient;
};

/// Runs forward, then backward with the plan that forward returned.
Results run(const Call& call, const MaskOrPlan& mask);
inline Results run(const Call& call) { return run(call, call.mask()); }

}  // namespace maskwise::test
