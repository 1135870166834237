// Gives each pass its working memory, and starts its kernels in order.
#include "base/error.h"
#include "cuda/backend.h"
#include "cuda/choice.h"

namespace maskwise::detail::gpu {
namespace {

/// With fewer blocks of queries, a block of keys looks at all of them in two turns.
constexpr Index kMostUnlistedBlocks = 64;

/// Where sums of a result are kept: in the result itself if it has their type.
Tensor sums_for(const Tensor& result, Stream& stream) {
  const DType dtype = sum_type(result.dtype);
  return result.dtype == dtype ? result : stream.take(dtype, result.shape);
}

Tensor zeros_for(const Tensor& result, Stream& stream) {
  const Tensor sums = sums_for(result, stream);
  stream.copy({}, sums);
  return sums;
}

/// The same pass with results of its own for each split, if there are several.
Forward in_splits(Forward pass, int splits, Stream& stream) {
  if (splits == 1) return pass;
  const auto for_each_split = [&](Index size) {
    const Shape& shape = pass.call.shape;
    return stream.take(sum_type(pass.out.dtype),
                       {shape.batch * splits, shape.heads, shape.queries, size});
  };
  pass.splits = splits;
  pass.out = for_each_split(pass.out.shape[3]);
  pass.statistics = for_each_split(2);
  pass.lse = pass.call.sinks = {};
  pass.call.keep_scale = {1};
  return pass;
}

/// Returns the rows' states. Sinks, and a bias that is the same for all keys, get their gradients.
Tensor prepare(const Call& call, const BackwardTensors& tensors, const Tensor& q_sums,
               Stream& stream) {
  const DType dtype = sum_type(call.q.dtype);
  const Index state_bytes =
      dtype == DType::kFloat64 ? sizeof(RowState<double>) : sizeof(RowState<float>);
  const auto for_each_row = [&](bool is_needed) {
    return is_needed
               ? stream.take(dtype, {call.shape.batch, call.shape.heads, call.shape.queries, 1})
               : Tensor{};
  };
  const bool has_row_bias = tensors.bias_gradient && tensors.bias_gradient.shape[3] == 1;
  const Preparation preparation{
      .call = call,
      .out = tensors.out,
      .out_gradient = tensors.out_gradient,
      .statistics = tensors.statistics,
      .lse_gradient = tensors.lse_gradient,
      .states = stream.take(DType::kUInt8, {call.shape.batch, call.shape.heads,
                                            round_up(call.shape.queries, kBlockRows), state_bytes}),
      .row_gradients = for_each_row(has_row_bias),
      .sink_gradients = for_each_row(static_cast<bool>(tensors.sinks_gradient)),
      .q_sums = q_sums};
  prepare_rows(stream, preparation);
  if (has_row_bias) sum_rows(stream, preparation.row_gradients, tensors.bias_gradient);
  if (tensors.sinks_gradient) {
    sum_rows(stream, preparation.sink_gradients,
             row_major(tensors.sinks_gradient.data, dtype, {1, call.shape.heads, 1, 1}));
  }
  return preparation.states;
}

const Range* viewers_of(const PlanView& plan, Stream& stream) {
  if (plan.cells == nullptr || plan.block_grid().shape[2] <= kMostUnlistedBlocks) return nullptr;
  auto* viewers = stream.take<Range>(plan.grid.shape[0] * plan.grid.shape[1] * plan.cell_count());
  find_viewers(stream, plan, viewers);
  return viewers;
}

}  // namespace

void forward(const Problem& problem, const ForwardTensors& tensors, const Gpu& gpu) {
  Stream stream(gpu);
  const Forward whole{
      make_call(problem, gpu, stream), tensors.out, tensors.lse, tensors.statistics, {}};
  Forward tiled = in_splits(whole, splits(problem, gpu), stream);
  tiled.call.packed_heads = packed_heads(problem);
  if (uses_tensor_cores(problem, gpu)) {
    forward_on_tensor_cores(stream, tiled);
  } else {
    tiled.sums = sums_for(tiled.out, stream);
    forward_plainly(stream, tiled);
  }
  if (tiled.splits > 1) join_splits(stream, tiled, whole);
  if (whole.call.sparse_below > 0) forward_by_rows(stream, whole);
}

void backward(const Problem& problem, const BackwardTensors& tensors, const Gpu& gpu) {
  Stream stream(gpu);
  const bool on_tensor_cores = uses_tensor_cores(problem, gpu);
  Backward pass{.call = make_call(problem, gpu, stream),
                .out_gradient =
                    on_tensor_cores ? aligned(tensors.out_gradient, stream) : tensors.out_gradient,
                .scales_sums_last = on_tensor_cores,
                .q_gradient = tensors.q_gradient,
                .k_gradient = tensors.k_gradient,
                .v_gradient = tensors.v_gradient};
  // The row kernel adds to the keys' gradients in any order, so tiles then do its work too.
  if (gpu.deterministic) pass.call.sparse_below = 0;
  const bool has_rows = pass.call.sparse_below > 0;
  const bool keys_add_to_queries = on_tensor_cores && !gpu.deterministic;
  if (keys_add_to_queries) {
    pass.q_sums = stream.take(DType::kFloat32,
                              {problem.shape.batch, problem.shape.heads, problem.shape.queries,
                               tile_width(problem.q, problem.v, Widths::kAll)});
  }
  pass.states = prepare(pass.call, tensors, pass.q_sums, stream);
  if (pass.q_sums) pass.q_sums.shape[3] = problem.head_size();
  pass.viewers = viewers_of(pass.call.plan, stream);

  if (tensors.bias_gradient && tensors.bias_gradient.shape[3] > 1) {
    pass.bias_gradient = tensors.bias_gradient;
    pass.call.only_scales = false;  // A bias of zeros has a gradient too.
    if (gpu.deterministic && problem.table) {
      fail(
          "relative_bias: on a GPU, the table's gradient is summed in any order, but this call "
          "has to be deterministic. Pass the bias as an array.");
    }
    if (gpu.deterministic) {
      sum_bias_gradient(stream, pass);
      pass.bias_gradient = {};
    } else {
      stream.copy({}, pass.bias_gradient);
    }
  }
  if (!on_tensor_cores) pass.q_sums = zeros_for(tensors.q_gradient, stream);
  if (!on_tensor_cores || has_rows) {
    pass.k_sums = zeros_for(tensors.k_gradient, stream);
    pass.v_sums = zeros_for(tensors.v_gradient, stream);
  }

  if (has_rows) backward_by_rows(stream, pass);
  const auto start = on_tensor_cores ? backward_on_tensor_cores : backward_plainly;
  start(stream, pass, Owner::kKeys);
  if (!keys_add_to_queries) start(stream, pass, Owner::kQueries);

  if (keys_add_to_queries) stream.copy(pass.q_sums, tensors.q_gradient, pass.call.scale.narrow);
  if (on_tensor_cores) return;
  const auto round = [&](const Tensor& sums, const Tensor& gradient) {
    if (sums.data != gradient.data) stream.copy(sums, gradient);
  };
  round(pass.q_sums, tensors.q_gradient);
  round(pass.k_sums, tensors.k_gradient);
  round(pass.v_sums, tensors.v_gradient);
}

}  // namespace maskwise::detail::gpu
