// The attention kernels, as the host sees them.
#pragma once

#include "base/dropout.h"
#include "plan/gpu/plan_view.h"

namespace maskwise::detail::gpu {

/// The tensor-core kernels copy rows in pieces of this many bytes, each aligned.
inline constexpr int kCopyBytes = 16;

/// They come in all widths for the usual calls, and in few for the others.
enum class Widths : std::uint8_t { kAll, kFew };

inline constexpr std::array kTileWidths = {32, 64, 96, 128, 256};

constexpr bool has_tile(Index element_bytes, int width, Widths widths) {
  if (element_bytes > 4 || element_bytes * width > 512) return false;
  return width % 64 == 0 || (widths == Widths::kAll && element_bytes * width <= 256);
}

/// The narrowest tile that holds a call's heads, or 0 if none does.
inline int tile_width(const Tensor& q, const Tensor& v, Widths widths) {
  for (const int width : kTileWidths) {
    if (std::max(q.shape[3], v.shape[3]) <= width && has_tile(size_of(q.dtype), width, widths))
      return width;
  }
  return 0;
}

/// A factor in both types that sums are kept in. Most GPUs are slow even to convert a double.
struct Number {
  double wide;
  float narrow = static_cast<float>(wide);

  template <class T>
  constexpr T as() const {
    if constexpr (std::is_same_v<T, float>)
      return narrow;
    else
      return wide;
  }
};

/// Where a row begins. Its numbers fit 32 bits, which halves the multiplications.
constexpr std::byte* address_of(const Tensor& tensor, RowId row) {
  const auto step = [&](Index index, int axis) {
    return static_cast<std::uint32_t>(index) * tensor.strides[axis];
  };
  return tensor.data + step(row.batch, 0) + step(row.head, 1) + step(row.query, 2);
}

/// A Problem, as a kernel's argument.
struct Call {
  Shape shape;
  Index key_heads;
  int group;
  Tensor q, k, v;
  Tensor sinks;
  Tensor table;  // Optional; row-major, and of the sum type.
  Number scale;
  Number softcap, inverse_softcap;
  Number keep_scale;
  bool
      only_scales;  // Whether a score is a product times a positive scale, but for a plan's floats.
  bool caps;
  bool drops;
  std::uint32_t dropout_threshold;
  std::uint64_t seed;
  const std::uint32_t* seed_halves;
  const std::int32_t* batch_ids;
  const std::int32_t* head_ids;
  float sparse_below;  // Blocks of a lower density are the row kernel's.
  PlanView plan;
  /// How many heads of a group share a block of rows in the forward pass, and so its keys. It is a
  /// power of two, and their queries fit in equal slots of the block.
  int packed_heads = 1;

  constexpr int packs_in_group() const { return (group + packed_heads - 1) / packed_heads; }
  constexpr Index rows() const { return shape.batch * shape.heads * shape.queries; }
  constexpr RowGrid row_grid() const { return {{shape.batch, shape.heads, shape.queries}}; }
};

/// All that the kernels need to know of a query, apart from its features.
template <class T>
struct alignas(16) RowState {
  T largest;     // These three serve the backward pass: a weight is exp(score - largest) / total,
  T log2_total;  // and a score's gradient is its weight * (the weight's gradient - delta).
  T delta;
  T slope;
  Index anchor;
  RowHash hash;
};

struct Forward {
  Call call;
  Tensor out, lse, statistics;
  Tensor sums;  // Of the sum type, and as `out`, which it may be. For the plain kernel only.
  /// Between how many thread blocks each row's keys are split. The results above then have as many
  /// batch rows for each of the call's.
  int splits = 1;
};

struct Backward {
  Call call;
  Tensor out_gradient;
  Tensor states{};  // Its rows are RowStates of the sum type, which fill each head's last block.
  // The queries that may see each cell, in each batch row and head of the plan; null for all.
  const Range* viewers = nullptr;
  // The plain and row kernels add to these sums. The tensor-core kernels add to `q_sums` if it is
  // there, with rows of their tile's width, and write the gradients, plus the other two sums if
  // those are there.
  Tensor q_sums{}, k_sums{}, v_sums{};
  bool scales_sums_last;  // Whether the sums lack their factors: the scale, and dropout's.
  Tensor q_gradient, k_gradient, v_gradient;
  Tensor bias_gradient{};  // Optional. It is added to in any order.
};

/// What comes before the backward kernels.
struct Preparation {
  Call call;
  Tensor out, out_gradient, statistics, lse_gradient;
  Tensor states;
  Tensor row_gradients;   // Optional; [B, H, Lq, 1]: the sum of each row's score gradients,
  Tensor sink_gradients;  // and what each gives its sink.
  Tensor q_sums;  // Optional; the tensor-core kernel's, at their full width, to be set to zero.
};

/// Whose gradients a backward kernel's thread blocks own.
enum class Owner : std::uint8_t { kQueries, kKeys };

// Each of these starts a kernel.

void forward_on_tensor_cores(const Stream& stream, const Forward& pass);
void forward_plainly(const Stream& stream, const Forward& pass);
void forward_by_rows(const Stream& stream, const Forward& pass);
/// Writes the results of `whole` from those of its splits, which lack sinks and dropout's factor.
void join_splits(const Stream& stream, const Forward& parts, const Forward& whole);

void prepare_rows(const Stream& stream, const Preparation& preparation);
void find_viewers(const Stream& stream, const PlanView& plan, Range* viewers);
/// Adds up `from` along the axes on which `to` has size 1, in a fixed order.
void sum_rows(const Stream& stream, const Tensor& from, const Tensor& to);

void backward_on_tensor_cores(const Stream& stream, const Backward& pass, Owner owner);
void backward_plainly(const Stream& stream, const Backward& pass, Owner owner);
void backward_by_rows(const Stream& stream, const Backward& pass);
/// Writes `pass.bias_gradient`, adding in a fixed order.
void sum_bias_gradient(const Stream& stream, const Backward& pass);

}  // namespace maskwise::detail::gpu
