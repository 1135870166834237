// Both passes of the row kernel, which takes the blocks whose keys are too scattered for tiles.
#include "cuda/kernels/row_lists.h"

namespace maskwise::detail::gpu {
namespace {

template <class T>
struct RowForward {
  using Arguments = Forward;
  static constexpr int kThreads = kRowThreads;

  static MASKWISE_DEVICE void run(const Forward& pass) {
    const Call& call = pass.call;
    if (job_of_warp<RowForward>() >= call.rows()) return;
    const RowId row = call.row_grid().id(job_of_warp<RowForward>());
    const BlockSummary block = block_at(call.plan, row);
    if (!is_sparse(call, block)) return;

    const RowState<T> state = state_of<T>(call, row);
    RowWarp<T> warp(call, row, call.v.shape[3]);
    T largest = kLowest<T>;
    T total = 0;
    warp.for_each_group([&](Key key, bool has_key) {
      T slope = 0;
      const T found = warp.score(state, block.is_biased, key, slope);
      const T score = has_key ? found : -kInfinity<T>;
      const T before = largest;
      largest = largest_of_lanes(larger(before, score));
      const T shrink = exp_of(before - largest);
      const T weight = exp_of(score - largest);
      total = (total * shrink) + weight;
      const bool is_dropped = call.drops && !is_kept(call, state.hash, hash_of_key(call.plan, key));
      warp.add_weighted(shrink, is_dropped ? 0 : weight, call.v);
    });
    const T factor = finish_row(pass, row, row, largest, sum_of_lanes(total), lane_index() == 0);
    const Row out = warp.own_row(pass.out);
    for (int feature = lane_index(); feature < out.size; feature += kLanes)
      out.set(feature, warp.sums()[feature] * factor);
  }
};

template <class T>
struct RowBackward {
  using Arguments = Backward;
  static constexpr int kThreads = kRowThreads;

  static MASKWISE_DEVICE void run(const Backward& pass) {
    const Call& call = pass.call;
    if (job_of_warp<RowBackward>() >= call.rows()) return;
    const RowId row = call.row_grid().id(job_of_warp<RowBackward>());
    const BlockSummary block = block_at(call.plan, row);
    if (!is_sparse(call, block)) return;

    const RowState<T> state = *states_from<T>(pass, row);
    RowWarp<T> warp(call, row, call.q.shape[3]);
    const Row out_gradient = warp.own_row(pass.out_gradient);
    const T keep_scale = call.keep_scale.as<T>();
    warp.for_each_group([&](Key key, bool has_key) {
      T slope = 0;
      const T weight = weight_of(warp.score(state, block.is_biased, key, slope), state);
      const T weight_gradient = warp.dot(out_gradient, call.v) * keep_scale;
      const bool is_dropped = call.drops && !is_kept(call, state.hash, hash_of_key(call.plan, key));
      T gradient = weight * ((is_dropped ? 0 : weight_gradient) - state.delta);
      if (pass.bias_gradient && has_key && call.table) {
        const Key distance = distance_of(rank_of(call.plan, row.batch, key), state.anchor);
        atomic_add(&TableRow<T>(pass.bias_gradient, row.batch, row.head).at(distance), gradient);
      } else if (pass.bias_gradient && has_key) {
        atomic_add(&warp.own_row(pass.bias_gradient).template at<T>(key), gradient);
      }
      gradient *= pass.scales_sums_last ? slope : slope * call.scale.as<T>();
      warp.add_weighted(1, gradient, call.k);
      warp.scatter(gradient, warp.own_row(call.q), pass.k_sums);
      const T kept = pass.scales_sums_last ? weight : weight * keep_scale;
      warp.scatter(is_dropped ? 0 : kept, out_gradient, pass.v_sums);
    });
    const Row sums = warp.own_row(pass.q_sums);
    for (int feature = lane_index(); feature < sums.size; feature += kLanes)
      sums.at<T>(feature) = warp.sums()[feature];
  }
};

}  // namespace

void forward_by_rows(const Stream& stream, const Forward& pass) {
  with_sum_type(pass.call.q.dtype, [&]<class T>(T) {
    launch_warps<RowForward<T>>(stream, pass.call.rows(),
                                RowWarp<T>::shared_bytes(pass.call.v.shape[3]), pass);
  });
}

void backward_by_rows(const Stream& stream, const Backward& pass) {
  with_sum_type(pass.call.q.dtype, [&]<class T>(T) {
    launch_warps<RowBackward<T>>(stream, pass.call.rows(),
                                 RowWarp<T>::shared_bytes(pass.call.q.shape[3]), pass);
  });
}

}  // namespace maskwise::detail::gpu
