// Joins the results of a forward pass whose keys were split between thread blocks.
#include "cuda/kernels/rows.h"

namespace maskwise::detail::gpu {
namespace {

/// A warp takes a row. Its splits count in a fixed order, by their shares of the softmax's total.
template <class T>
struct JoinSplits {
  static constexpr int kThreads = 128;

  struct Arguments {
    Forward whole;
    Tensor outs;
    Tensor statistics;
    int splits;
  };

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const Call& call = a.whole.call;
    if (job_of_warp<JoinSplits>() >= call.rows()) return;
    const RowId row = call.row_grid().id(job_of_warp<JoinSplits>());
    if (is_sparse(call, block_at(call.plan, row))) return;
    const auto part_of = [&](const Tensor& tensor, int split) {
      return tensor.row((row.batch * a.splits) + split, row.head, row.query);
    };

    T largest = kLowest<T>;
    for (int split = lane_index(); split < a.splits; split += kLanes) {
      const Row statistics = part_of(a.statistics, split);
      if (statistics.at<T>(1) != 0) largest = larger(largest, statistics.at<T>(0));
    }
    largest = largest_of_lanes(largest);
    T* weights = shared_at<T>(0) + (warp_index() * a.splits);
    T total = 0;
    for (int split = lane_index(); split < a.splits; split += kLanes) {
      const Row statistics = part_of(a.statistics, split);
      const T own = statistics.at<T>(1);
      total += weights[split] = own != 0 ? own * exp_of(statistics.at<T>(0) - largest) : 0;
    }
    const T factor = finish_row(a.whole, row, row, largest, sum_of_lanes(total), lane_index() == 0);
    sync_warp();

    const Row out = a.whole.out.row(row.batch, row.head, row.query);
    for (int feature = lane_index(); feature < out.size; feature += kLanes) {
      T sum = 0;
      MASKWISE_UNROLLED_BY(8)
      for (int split = 0; split < a.splits; ++split)
        sum += weights[split] * part_of(a.outs, split).template at<T>(feature);
      out.set(feature, sum * factor);
    }
  }
};

}  // namespace

void join_splits(const Stream& stream, const Forward& parts, const Forward& whole) {
  with_sum_type(whole.call.q.dtype, [&]<class T>(T) {
    launch_warps<JoinSplits<T>>(stream, whole.call.rows(), parts.splits * sizeof(T),
                                {whole, parts.out, parts.statistics, parts.splits});
  });
}

}  // namespace maskwise::detail::gpu
