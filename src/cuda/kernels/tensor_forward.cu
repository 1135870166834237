// The forward pass on the tensor cores. A thread block owns some queries, a quarter for each warp.
// V arrives while the scores are made, and the next K while V is used.
#include "cuda/kernels/pairs.h"
#include "cuda/kernels/softmax.h"
#include "cuda/kernels/tensor_launch.h"
#include "cuda/kernels/tensor_products.h"

namespace maskwise::detail::gpu {
namespace {

/// What each of two thread blocks may have on sm_86 and sm_89.
constexpr int kHalfOfSharedBytes = 49 << 10;

template <class Element, int kWidth, int kWarpRows>
struct TensorForward {
  using Arguments = Forward;
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kQueries = 4 * kWarpRows;

  using Queries = SharedTile<Element, kQueries, kWidth>;
  // Where the sums take 128 of a thread's 255 registers, the scores of 32 keys fit beside them.
  static constexpr int kMostKeys = kWarpRows * kWidth < 128 * kLanes ? 64 : 32;
  static constexpr int kKeysThatFit =
      ((kWidth <= 128 ? kHalfOfSharedBytes : kMostSharedBytes) - Queries::kBytes) /
      (2 * Queries::kRowBytes);
  static constexpr int kKeys = std::min<int>(kMostKeys, std::bit_floor<unsigned>(kKeysThatFit));
  using Keys = SharedTile<Element, kKeys, kWidth>;
  using Bits = TileBits<kQueries, kKeys>;
  using Sums = Fragment<float, kWarpRows, kWidth>;

  static constexpr int kBitsAt = Queries::kBytes + (2 * Keys::kBytes);
  static constexpr int kStatesAt = kBitsAt + sizeof(Bits);
  static constexpr int kStatesEnd = kStatesAt + (kQueries * sizeof(RowState<float>));
  // Only dropout and distances read the states. Where there is no room, they work them out each
  // time.
  static constexpr bool kKeepsStates = kStatesEnd <= kHalfOfSharedBytes || kWidth > 128;
  static constexpr int kSharedBytes = kKeepsStates ? kStatesEnd : kStatesAt;

  /// Returns what gives the state of a row of the block, after the next barrier.
  template <class RowOf>
  static MASKWISE_DEVICE auto states_of(const Call& call, const RowOf& row_of) {
    auto* kept = shared_at<RowState<float>>(kStatesAt);
    if (kKeepsStates && (call.drops || call.plan.anchors != nullptr) && thread_index() < kQueries)
      kept[thread_index()] = state_of<float>(call, row_of(thread_index()));
    return [&call, &row_of, kept](int row) {
      return kKeepsStates ? kept[row] : state_of<float>(call, row_of(row));
    };
  }

  static MASKWISE_DEVICE void run(const Forward& pass) {
    const Call& call = pass.call;
    const Share share = Shares<kQueries>{pass}.own();
    const Index batch = share.first.batch;
    const Key key_head = static_cast<Key>(share.first.head) / call.group;
    const int first_row = held_warp_index() * kWarpRows;
    const Panels<Queries::kRowBytes> layout;
    const Queries q{0, layout};
    const Keys k{Queries::kBytes, layout};
    const Keys v{Queries::kBytes + Keys::kBytes, layout};
    Bits& bits = *shared_at<Bits>(kBitsAt);

    KeyWalk<kQueries, kKeys> walk(call, share);
    const auto row_of = [&](int row) { return walk.row(row); };
    Tile tile = walk.next();
    if (tile.exists()) {
      q.template start_gathering<kThreads>(call.q, row_of);
      k.template start_loading<kThreads>(call.k, {batch, key_head, tile.key});
    }
    const auto state_at = states_of(call, row_of);

    Sums sums{};
    // All tiles of a walk agree on this.
    Softmax<float, kWarpRows> softmax(tile.is_only_scaled() ? call.scale.narrow : 1);
    while (tile.exists()) {
      if (tile.is_partial()) {
        sync_warp();  // A warp reads only the bits that it writes.
        bits.template fill<kThreads>(call.plan, tile.key, row_of);
      }
      const Tile next = walk.next();
      wait_for_copies();
      sync_block();
      v.template start_loading<kThreads>(call.v, {batch, key_head, tile.key});

      Fragment<float, kWarpRows, kKeys> scores{};
      add_dots(scores, q, first_row, k);
      wait_for_copies();
      const bool is_guarded =
          sync_block_any(tile.is_partial() && v.template has_nonfinite<kThreads>());
      if (next.exists()) k.template start_loading<kThreads>(call.k, {batch, key_head, next.key});

      const auto pairs = pairs_of<Owner::kQueries>(scores, call, batch, tile, first_row, state_at);
      if (!tile.is_only_scaled()) pairs.template score<false>(scores, [](int, int, float) {});
      if (tile.is_partial()) pairs.hide(bits, scores, -kInfinity<float>);
      softmax.weigh(scores, [&](int row, float factor) {
        MASKWISE_UNROLLED
        for (float& sum : sums.at[row]) sum *= factor;
      });
      if (call.drops) pairs.drop(scores);
      if (is_guarded) pairs.hide(bits, scores, kLeftOut<float>);
      Weights<Element, kWarpRows, kKeys>(scores).add_product(sums, v, 0, is_guarded);
      tile = next;
    }
    softmax.finish(pass, walk, share, first_row, [&](int row, const Row& out, float factor) {
      if (kQueries == kBlockRows && out.dtype == DType::kFloat32) {
        store_row<float>(sums.at[row], factor, out, 0);
      } else {
        store_row<Element>(sums.at[row], factor, out, 0);
      }
    });
  }
};

template <class Element, int kWidth, int kWarpRows>
void start(const Stream& stream, const Forward& pass) {
  using Kernel = TensorForward<Element, kWidth, kWarpRows>;
  launch_tiles<Kernel>(stream, Shares<Kernel::kQueries>{pass}.count(), pass);
}

}  // namespace

void forward_on_tensor_cores(const Stream& stream, const Forward& pass) {
  if (pass.call.shape.queries <= kBlockRows) {
    with_tensor_shape<Widths::kFew>(pass.call, [&]<class Element>(Element, auto width) {
      start<Element, decltype(width)::value, 16>(stream, pass);
    });
    return;
  }
  // With 32 rows to a warp, each load from shared memory feeds four products, and not two.
  with_tensor_shape<Widths::kAll>(pass.call, [&]<class Element>(Element, auto width) {
    constexpr int kWidth = decltype(width)::value;
    start<Element, kWidth, kWidth * sizeof(Element) <= 256 ? 32 : 16>(stream, pass);
  });
}

}  // namespace maskwise::detail::gpu
