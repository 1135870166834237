// The attention kernels, as the host sees them.
#pragma once

#include "base/dropout.h"
#include "plan/gpu/plan_view.h"

namespace maskwise::detail::gpu {

/// The widest head of the tensor-core kernels.
inline constexpr Index kWidestTensorHead = 256;
/// They copy rows in pieces of this many bytes, each aligned.
inline constexpr int kCopyBytes = 16;

/// A Problem, as a kernel's argument.
struct Call {
  Shape shape;
  Index key_heads;
  int group;
  Tensor q, k, v;
  Tensor sinks;
  double scale;
  double softcap;
  double keep_scale;
  bool drops;
  std::uint32_t dropout_threshold;
  std::uint64_t seed;
  const std::uint32_t* seed_halves;
  const std::int32_t* batch_ids;
  const std::int32_t* head_ids;
  float sparse_below;  // Blocks of a lower density are the row kernel's.
  PlanView plan;

  constexpr Index rows() const { return shape.batch * shape.heads * shape.queries; }
  constexpr RowGrid row_grid() const { return {{shape.batch, shape.heads, shape.queries}}; }
  /// Each head's RowStates fill whole blocks.
  constexpr RowGrid state_grid() const {
    return {{shape.batch, shape.heads, round_up(shape.queries, kBlockRows)}};
  }
};

/// All that the kernels need to know of a query, apart from its features.
template <class T>
struct alignas(16) RowState {
  T largest;  // These three serve the backward pass: a weight is exp(score - largest) * inverse,
  T inverse;  // and a score's gradient is its weight * (the weight's gradient - delta).
  T delta;
  T slope;
  Index anchor;
  RowHash hash;
};

struct Forward {
  Call call;
  Tensor out, lse, statistics;
  Tensor sums;  // Of the sum type, and as `out`, which it may be. For the plain kernel only.
};

/// The blocks of queries that may see a cell of keys.
struct Viewers {
  Key begin;
  Key end;
};

struct Backward {
  Call call;
  Tensor out_gradient;
  const void* states = nullptr;      // RowStates of the sum type.
  const Viewers* viewers = nullptr;  // For each batch row, head and cell of the plan; null for all.
  // The plain and row kernels add to these sums. The tensor-core kernels add to `q_sums` if it is
  // there, and write the gradients, plus the other two sums if those are there.
  Tensor q_sums{}, k_sums{}, v_sums{};
  Tensor q_gradient, k_gradient, v_gradient;
  Tensor bias_gradient{};  // Optional. It is added to in any order.
};

/// What comes before the backward kernels.
struct Preparation {
  Call call;
  Tensor out, out_gradient, statistics, lse_gradient;
  void* states;
  Tensor row_gradients;   // Optional; [B, H, Lq, 1]: the sum of each row's score gradients,
  Tensor sink_gradients;  // and what each gives its sink.
};

/// Whose gradients a backward kernel's thread blocks own.
enum class Owner : std::uint8_t { kQueries, kKeys };

// Each of these starts a kernel.

void forward_on_tensor_cores(const Stream& stream, const Forward& pass);
void forward_plainly(const Stream& stream, const Forward& pass);
void forward_by_rows(const Stream& stream, const Forward& pass);

void prepare_rows(const Stream& stream, const Preparation& preparation);
void find_viewers(const Stream& stream, const PlanView& plan, Viewers* viewers);
/// Adds up `from` along the axes on which `to` has size 1, in a fixed order.
void sum_rows(const Stream& stream, const Tensor& from, const Tensor& to);

void backward_on_tensor_cores(const Stream& stream, const Backward& pass, Owner owner);
void backward_plainly(const Stream& stream, const Backward& pass, Owner owner);
void backward_by_rows(const Stream& stream, const Backward& pass);
/// Writes `pass.bias_gradient`, adding in a fixed order.
void sum_bias_gradient(const Stream& stream, const Backward& pass);

}  // namespace maskwise::detail::gpu
