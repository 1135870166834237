// The forward pass without tensor cores. A thread block owns 64 queries.
#include "cuda/kernels/plain_tiles.h"
#include "cuda/kernels/softmax.h"

namespace maskwise::detail::gpu {
namespace {

template <class T>
struct PlainForward {
  using Arguments = Forward;
  using Tiles = PlainTiles<T>;
  static constexpr int kThreads = kPlainThreads;

  static MASKWISE_DEVICE void run(const Forward& pass) {
    const Call& call = pass.call;
    const Share share = Shares<kPlainTile>{pass}.own();
    const RowId first = share.first;
    KeyWalk<kPlainTile, kPlainTile> walk(call, share);
    if (walk.row(0).query >= call.shape.queries) return;

    Tiles& tiles = *shared_at<Tiles>(0);
    if (thread_index() < kPlainTile)
      tiles.states[thread_index()] = state_of<T>(call, walk.row(thread_index()));
    const auto own = [&](const Tensor& tensor, RowId from) {
      return Tokens{tensor, from.batch, from.head, static_cast<Key>(from.query), &call};
    };
    const Tokens sums = own(pass.sums, share.place_of(first));
    const auto for_each_sum = [&](const auto& use) {
      for (int feature = 0; feature < sums.features(); feature += kPlainTile) {
        Tiles::for_each_own(sums, feature, [&](int row, int /*column*/, int at) {
          use(row, at, sums[Tiles::own_row(row)].template at<T>(at));
        });
      }
    };
    for_each_sum([](int /*row*/, int /*feature*/, T& sum) { sum = 0; });

    Softmax<T, 16> softmax;
    for (Tile tile = walk.next(); tile.exists(); tile = walk.next()) {
      const auto visiting = [&](const Tensor& tensor) {
        return Tokens{tensor, first.batch, tile.head / call.group, tile.key};
      };
      sync_block();
      if (tile.is_partial()) {
        tiles.bits.template fill<kThreads>(call.plan, tile.key,
                                           [&](int row) { return walk.row(row); });
      }
      auto scores = tiles.dots(own(call.q, first), visiting(call.k));

      const auto pairs = tiles.template pairs<Owner::kQueries>(call, first.batch, tile);
      pairs.template score<true>(scores, [](int, int, T) {});
      if (tile.is_partial()) pairs.hide(tiles.bits, scores, -kInfinity<T>);
      T shrink[2] = {};
      softmax.weigh(scores, [&](int row, T factor) { shrink[row] = factor; });
      if (call.drops) pairs.drop(scores);
      if (tile.is_partial()) pairs.hide(tiles.bits, scores, kLeftOut<T>);
      tiles.add_product(sums, shrink, 1, scores, visiting(call.v));
    }

    T factors[2] = {};
    softmax.finish(pass, walk, share, Tiles::first_row(),
                   [&](int row, const Row& /*out*/, T factor) { factors[row] = factor; });
    for_each_sum([&](int row, int feature, const T& sum) {
      own(pass.out, share.place_of(first))[Tiles::own_row(row)].set(feature, sum * factors[row]);
    });
  }
};

}  // namespace

void forward_plainly(const Stream& stream, const Forward& pass) {
  with_sum_type(pass.call.q.dtype, [&]<class T>(T) {
    launch<PlainForward<T>>(stream, Shares<kPlainTile>{pass}.count(), sizeof(PlainTiles<T>), pass);
  });
}

}  // namespace maskwise::detail::gpu
