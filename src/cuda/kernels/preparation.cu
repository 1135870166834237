// The small kernels before the backward pass.
#include "cuda/kernels/walk.h"

namespace maskwise::detail::gpu {
namespace {

/// A thread block takes a block of rows, with those that fill a head's last one, and a thread a
/// row.
template <class T>
struct PrepareRows {
  using Arguments = Preparation;
  static constexpr int kThreads = kBlockRows;
  static constexpr int kTeam = 8;  // Of lanes that read their rows together, one after another.

  /// A lane's part of the dot product of two rows, whose order depends on their size alone.
  template <class Stored>
  static MASKWISE_DEVICE T part_of_dot(const Row& a, const Row& b) {
    constexpr int kInPiece = kCopyBytes / sizeof(Stored);
    struct alignas(kCopyBytes) Piece {
      Stored at[kInPiece];
    };
    const auto piece_of = [](const Row& row, int first) {
      if (row.stride == sizeof(Stored) && row.size % kInPiece == 0 &&
          reinterpret_cast<std::uintptr_t>(row.data) % kCopyBytes == 0)
        return row.at<Piece>(first);
      Piece piece{};
      MASKWISE_UNROLLED
      for (int at = 0; at < kInPiece; ++at) {
        if (first + at < row.size) piece.at[at] = row.at<Stored>(first + at);
      }
      return piece;
    };
    T sum = 0;
    for (int first = lane_index() % kTeam * kInPiece; first < a.size; first += kTeam * kInPiece) {
      const Piece pieces[2] = {piece_of(a, first), piece_of(b, first)};
      MASKWISE_UNROLLED
      for (int at = 0; at < kInPiece; ++at)
        sum += convert<T>(pieces[0].at[at]) * convert<T>(pieces[1].at[at]);
    }
    return sum;
  }

  /// Of the thread's row of the output with its gradient.
  static MASKWISE_DEVICE T dot_of_own(const Preparation& a, RowId first) {
    T own = 0;
    with_stored_type<T>(a.out, [&]<class Stored>(Stored) {
      MASKWISE_UNROLLED_BY(1)
      for (int turn = 0; turn < kTeam; ++turn) {
        const Index query = first.query + (Index{thread_index()} / kTeam * kTeam) + turn;
        const T part = query < a.call.shape.queries
                           ? part_of_dot<Stored>(a.out.row(first.batch, first.head, query),
                                                 a.out_gradient.row(first.batch, first.head, query))
                           : 0;
        const T sum = sum_of_lanes<kTeam>(part);
        if (turn == lane_index() % kTeam) own = sum;
      }
    });
    return own;
  }

  static MASKWISE_DEVICE void clear(const Tensor& sums, RowId first) {
    struct alignas(kCopyBytes) Piece {
      float at[4];
    };
    auto* pieces = reinterpret_cast<Piece*>(sums.row(first.batch, first.head, first.query).data);
    const Index rows = smaller(Index{kBlockRows}, sums.shape[2] - first.query);
    const auto count = static_cast<int>(rows * sums.shape[3] / 4);
    for (int at = thread_index(); at < count; at += kThreads) pieces[at] = {};
  }

  static MASKWISE_DEVICE void run(const Preparation& a) {
    const Call& call = a.call;
    const RowId first = blocks_of<kBlockRows>(call, Owner::kQueries).first(Owner::kQueries);
    if (a.q_sums) clear(a.q_sums, first);
    const T dot = dot_of_own(a, first);
    const RowId id{first.batch, first.head, first.query + thread_index()};
    const auto row_of = [&](const Tensor& tensor) {
      return tensor.row(id.batch, id.head, id.query);
    };
    RowState<T> state = state_of<T>(call, id);
    const bool is_real = id.query < call.shape.queries;
    T to_sink = 0;
    T from_lse = 0;
    // The total is 0 for a row that sees nothing, or only scores of -inf.
    if (is_real && row_of(a.statistics).template at<T>(1) != 0) {
      if (a.lse_gradient) from_lse = row_of(a.lse_gradient).template at<T>(0);
      state.largest = row_of(a.statistics).template at<T>(0);
      state.log2_total = std::log2(row_of(a.statistics).template at<T>(1));
      state.delta = dot - from_lse;
      const T sink = call.sinks ? call.sinks.row(0, 0, 0).get<T>(id.head) : -kInfinity<T>;
      to_sink = -weight_of(sink, state) * state.delta;
    }
    *reinterpret_cast<RowState<T>*>(address_of(a.states, id)) = state;
    if (is_real && a.sink_gradients) row_of(a.sink_gradients).template at<T>(0) = to_sink;
    if (is_real && a.row_gradients) row_of(a.row_gradients).template at<T>(0) = from_lse - to_sink;
  }
};

/// A warp takes one cell of one head of the plan.
struct FindViewers {
  static constexpr int kThreads = 128;

  struct Arguments {
    PlanView plan;
    Range* viewers;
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
    if (lane_index() == 0) a.viewers[job] = {Index{begin} * kBlockRows, Index{end} * kBlockRows};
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
    launch<PrepareRows<T>>(stream, blocks_of<kBlockRows>(preparation.call, Owner::kQueries).count(),
                           0, preparation);
  });
}

void find_viewers(const Stream& stream, const PlanView& plan, Range* viewers) {
  launch_warps<FindViewers>(stream, FindViewers::jobs(plan).rows(), 0, {plan, viewers});
}

void sum_rows(const Stream& stream, const Tensor& from, const Tensor& to) {
  launch<SumRows>(stream, grid_of(to).rows(), SumRows::kThreads / kLanes * sizeof(double),
                  {from, to});
}

}  // namespace maskwise::detail::gpu
