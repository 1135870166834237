// The small kernels before the backward pass.
#include "cuda/kernels/walk.h"

namespace maskwise::detail::gpu {
namespace {

/// A warp takes a row, or one of those that fill a head's last block.
template <class T>
struct PrepareRows {
  using Arguments = Preparation;
  static constexpr int kThreads = 128;

  static MASKWISE_DEVICE void run(const Preparation& a) {
    const Call& call = a.call;
    const Index job = job_of_warp<PrepareRows>();
    const RowId id = call.state_grid().id(job);
    const auto row_of = [&](const Tensor& tensor) {
      return tensor.row(id.batch, id.head, id.query);
    };
    RowState<T> state = state_of<T>(call, id);
    const bool is_real = id.query < call.shape.queries;
    T to_sink = 0;
    T from_lse = 0;
    // The total is 0 for a row that sees nothing, or only scores of -inf.
    if (is_real && row_of(a.statistics).template at<T>(1) != 0) {
      T products = 0;
      for (int feature = lane_index(); feature < a.out.shape[3]; feature += kLanes) {
        products += row_of(a.out).template get<T>(feature) *
                    row_of(a.out_gradient).template get<T>(feature);
      }
      if (a.lse_gradient) from_lse = row_of(a.lse_gradient).template at<T>(0);
      state.largest = row_of(a.statistics).template at<T>(0);
      state.inverse = 1 / row_of(a.statistics).template at<T>(1);
      state.delta = sum_of_lanes(products) - from_lse;
      const T sink = call.sinks ? call.sinks.row(0, 0, 0).get<T>(id.head) : -kInfinity<T>;
      to_sink = -exp_of(sink - state.largest) * state.inverse * state.delta;
    }
    if (lane_index() > 0) return;
    static_cast<RowState<T>*>(a.states)[job] = state;
    if (is_real && a.sink_gradients) row_of(a.sink_gradients).template at<T>(0) = to_sink;
    if (is_real && a.row_gradients) row_of(a.row_gradients).template at<T>(0) = from_lse - to_sink;
  }
};

/// A warp takes one cell of one head of the plan.
struct FindViewers {
  static constexpr int kThreads = 128;

  struct Arguments {
    PlanView plan;
    Viewers* viewers;
  };

  static constexpr RowGrid jobs(const PlanView& plan) {
    return {{plan.grid.shape[0], plan.grid.shape[1], plan.cell_count()}};
  }

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const Index job = job_of_warp<FindViewers>();
    if (job >= jobs(a.plan).rows()) return;
    const RowId id = jobs(a.plan).id(job);
    const auto cell = static_cast<int>(id.query);
    Key begin = kNoKey;
    Key end = 0;
    for (Key block = lane_index(); block < a.plan.block_grid().shape[2]; block += kLanes) {
      const Cells cells =
          cells_at(a.plan, {id.batch, id.head, Index{block} * kBlockRows}, cell / 32);
      if (((cells.seen >> (cell % 32)) & 1U) == 0) continue;
      begin = smaller(begin, block);
      end = block + 1;
    }
    end = largest_of_lanes(end);
    begin = smaller(smallest_of_lanes(begin), end);
    if (lane_index() == 0) a.viewers[job] = {begin, end};
  }
};

/// A thread block takes one entry of the result.
struct SumRows {
  static constexpr int kThreads = 128;

  struct Arguments {
    Tensor from;
    Tensor to;
  };

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const RowId own = grid_of(a.to).id(block_index());
    const auto extent = [&](int axis) { return a.to.shape[axis] == 1 ? a.from.shape[axis] : 1; };
    const RowGrid sharing{{extent(0), extent(1), extent(2)}};
    double sum = 0;
    for (Index index = thread_index(); index < sharing.rows(); index += kThreads) {
      const RowId offset = sharing.id(index);
      sum += a.from.row(own.batch + offset.batch, own.head + offset.head, own.query + offset.query)
                 .get<double>(0);
    }
    sum = sum_of_lanes(sum);
    auto* of_warps = shared_at<double>(0);
    if (lane_index() == 0) of_warps[warp_index()] = sum;
    sync_block();
    if (thread_index() > 0) return;
    for (int warp = 1; warp < kThreads / kLanes; ++warp) sum += of_warps[warp];
    a.to.row(own.batch, own.head, own.query).set(0, sum);
  }
};

}  // namespace

void prepare_rows(const Stream& stream, const Preparation& preparation) {
  with_sum_type(preparation.call.q.dtype, [&]<class T>(T) {
    launch_warps<PrepareRows<T>>(stream, preparation.call.state_grid().rows(), 0, preparation);
  });
}

void find_viewers(const Stream& stream, const PlanView& plan, Viewers* viewers) {
  launch_warps<FindViewers>(stream, FindViewers::jobs(plan).rows(), 0, {plan, viewers});
}

void sum_rows(const Stream& stream, const Tensor& from, const Tensor& to) {
  launch<SumRows>(stream, grid_of(to).rows(), SumRows::kThreads / kLanes * sizeof(double),
                  {from, to});
}

}  // namespace maskwise::detail::gpu
