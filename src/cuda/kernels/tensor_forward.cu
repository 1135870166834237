// The forward pass on the tensor cores. A thread block owns some queries of one head, a quarter for
// each warp. V arrives while the scores are made, and the next K while V is used.
#include "cuda/kernels/pairs.h"
#include "cuda/kernels/softmax.h"
#include "cuda/kernels/tensor_tiles.h"

namespace maskwise::detail::gpu {
namespace {

template <class Half, int kWidth>
struct TensorForward {
  using Arguments = Forward;
  static constexpr int kThreads = kTensorThreads;

  // With 32 rows to a warp, each load from shared memory feeds four products, and not two. The sums
  // take up to 128 of a thread's 255 registers, and the scores 64 or 32 more.
  static constexpr int kWarpRows = kWidth <= 128 ? 32 : 16;
  static constexpr int kQueries = 4 * kWarpRows;
  static constexpr int kKeys = kWidth <= 64 ? 64 : 32;

  using Queries = SharedTile<kQueries, kWidth>;
  using Keys = SharedTile<kKeys, kWidth>;
  using Bits = TileBits<kQueries, kKeys>;
  using Sums = Fragment<float, kWarpRows, kWidth>;
  using TilePairs = Pairs<float, Owner::kQueries, kWarpRows, kKeys>;

  static constexpr int kStatesAt = Queries::kBytes + (2 * Keys::kBytes);
  static constexpr int kBitsAt = kStatesAt + (kQueries * sizeof(RowState<float>));
  static constexpr int kSharedBytes = kBitsAt + (2 * sizeof(Bits));
  static_assert(kSharedBytes <= kMostSharedBytes);

  static MASKWISE_DEVICE void run(const Forward& pass) {
    const Call& call = pass.call;
    const RowId first = blocks_of<kQueries>(call, Owner::kQueries).first(Owner::kQueries);
    const Key key_head = static_cast<Key>(first.head) / call.group;
    const int first_row = warp_index() * kWarpRows;
    constexpr Queries kQ{0};
    constexpr Keys kK{Queries::kBytes};
    constexpr Keys kV{Queries::kBytes + Keys::kBytes};
    auto* states = shared_at<RowState<float>>(kStatesAt);

    KeyWalk<kQueries, kKeys> walk(call, first);
    Tile tile = walk.next();
    if (tile.exists()) {
      kQ.start_loading(call.q, first.batch, first.head, tile.query);
      kK.start_loading(call.k, first.batch, key_head, tile.key);
    }
    if (thread_index() < kQueries) {
      states[thread_index()] =
          state_of<float>(call, {first.batch, first.head, first.query + thread_index()});
    }

    Sums sums{};
    Softmax<float, kWarpRows> softmax;
    // A warp may still read the last tile's bits when another writes the next's.
    for (int turn = 0; tile.exists(); turn ^= 1) {
      Bits& bits = shared_at<Bits>(kBitsAt)[turn];
      if (tile.is_partial)
        bits.template fill<kThreads>(call.plan, first.batch, tile,
                                     [&](int row) { return walk.owns(row); });
      const Tile next = walk.next();
      wait_for_copies();
      sync_block();
      kV.start_loading(call.v, first.batch, key_head, tile.key);

      const TilePairs pairs(call, first.batch, tile, first_row, states);
      typename TilePairs::Values scores{};
      add_dots<Half>(scores, kQ, first_row, kK);
      wait_for_copies();
      const bool is_guarded = sync_block_any(tile.is_partial && kV.template has_nonfinite<Half>());
      if (next.exists()) kK.start_loading(call.k, first.batch, key_head, next.key);

      pairs.template score<false>(scores, [](int, int, float) {});
      if (tile.is_partial) pairs.hide(bits, scores, -kInfinity<float>);
      softmax.weigh(scores, [&](int row, float factor) {
        MASKWISE_UNROLLED
        for (float& sum : sums.at[row]) sum *= factor;
      });
      if (call.drops) {
        pairs.with_dropout([&](int row, int column, bool is_kept) {
          scores.at[row][column] = is_kept ? scores.at[row][column] : 0;
        });
      }
      if (is_guarded) pairs.hide(bits, scores, kLeftOut<float>);
      add_product<Half>(sums, Operand<kWarpRows, kKeys>::template from<Half>(scores), kV, 0,
                        is_guarded);
      tile = next;
    }
    softmax.finish(pass, walk, first, first_row, [&](int row, RowId id, float factor) {
      store_row<Half>(sums.at[row], factor, pass.out.row(id.batch, id.head, id.query), 0);
    });
  }
};

}  // namespace

void forward_on_tensor_cores(const Stream& stream, const Forward& pass) {
  with_tensor_shape(pass.call, [&]<class Half>(Half, auto width) {
    using Kernel = TensorForward<Half, decltype(width)::value>;
    launch<Kernel>(stream, blocks_of<Kernel::kQueries>(pass.call, Owner::kQueries).count(),
                   Kernel::kSharedBytes, pass);
  });
}

}  // namespace maskwise::detail::gpu
