// The backward pass without tensor cores; sides.h has its terms. Each sum has one owner, so its
// order is fixed.
#include "cuda/kernels/plain_tiles.h"
#include "cuda/kernels/sides.h"

namespace maskwise::detail::gpu {
namespace {

/// The weights of a tile, and the gradients of its products.
template <class T, Owner kOwner>
struct TileGradients {
  using Tiles = PlainTiles<T>;

  typename Tiles::Values weights;
  typename Tiles::Values gradients;

  /// `take(pairs, gradients)` sees the gradients of the scores.
  template <class Take>
  MASKWISE_DEVICE TileGradients(const Backward& pass, Index batch, const Tile& tile, Tiles& tiles,
                                const Take& take) {
    const Side own = side_of(pass, tile, kOwner);
    const Side other = side_of(pass, tile, other_than(kOwner));
    sync_block();
    if (thread_index() < kPlainTile)
      tiles.states[thread_index()] =
          states_from<T>(pass, {batch, tile.head, tile.query})[thread_index()];
    if (tile.is_partial()) {
      tiles.bits.template fill<kPlainThreads>(pass.call.plan, tile.key, [&](int row) {
        return RowId{batch, tile.head, tile.query + row};
      });
    }
    weights = tiles.dots({own.scored, batch, own.head, own.first},
                         {other.scored, batch, other.head, other.first});
    gradients = tiles.dots({own.valued, batch, own.head, own.first},
                           {other.valued, batch, other.head, other.first});
    const auto pairs = tiles.template pairs<kOwner>(pass.call, batch, tile);
    pairs.template differentiate<true>(tiles.bits, weights, gradients,
                                       [&](const auto& found) { take(pairs, found); });
  }
};

template <class T, Owner kOwner>
struct PlainBackward {
  using Arguments = Backward;
  static constexpr int kThreads = kPlainThreads;
  static constexpr bool kByKey = kOwner == Owner::kKeys;

  static MASKWISE_DEVICE void run(const Backward& pass) {
    auto& tiles = *shared_at<PlainTiles<T>>(0);
    const RowId first = blocks_of<kPlainTile>(pass.call, kOwner).first(kOwner);
    auto walk = walk_of<kOwner, kPlainTile, kPlainTile>(pass, first);
    for (Tile tile = walk.next(); tile.exists(); tile = walk.next()) {
      const TileGradients<T, kOwner> found(pass, first.batch, tile, tiles,
                                           [&](const auto& pairs, const auto& gradients) {
                                             if (kByKey && pass.bias_gradient)
                                               pairs.add_to(pass.bias_gradient, gradients);
                                           });
      const Side other = side_of(pass, tile, other_than(kOwner));
      const auto add = [&](const Tensor& sums, Number factor, const auto& left,
                           const Tensor& right) {
        tiles.add_product({sums, first.batch, first.head, static_cast<Key>(first.query)}, {1, 1},
                          factor.as<T>(), left, {right, first.batch, other.head, other.first});
      };
      add(kByKey ? pass.k_sums : pass.q_sums, pass.call.scale, found.gradients, other.scored);
      if constexpr (kByKey) add(pass.v_sums, pass.call.keep_scale, found.weights, other.valued);
    }
  }
};

/// A thread block owns a tile of the bias, and goes through all the tiles of scores that share it.
template <class T>
struct SumBiasGradient {
  using Arguments = Backward;
  using Tiles = PlainTiles<T>;
  using Values = typename Tiles::Values;
  static constexpr int kThreads = kPlainThreads;

  static constexpr RowGrid tile_rows(const Tensor& bias) {
    return {{bias.shape[0], bias.shape[1], divide_up(bias.shape[2], kPlainTile)}};
  }

  static MASKWISE_DEVICE void run(const Backward& pass) {
    const Call& call = pass.call;
    const Tensor& bias = pass.bias_gradient;
    auto& tiles = *shared_at<Tiles>(0);
    const Index key_tiles = divide_up(bias.shape[3], kPlainTile);
    const RowId own = tile_rows(bias).id(block_index() / key_tiles);
    const auto key = static_cast<Key>(block_index() % key_tiles * kPlainTile);
    const RowGrid sharing{{bias.shape[0] == 1 ? call.shape.batch : 1,
                           bias.shape[1] == 1 ? call.shape.heads : 1,
                           bias.shape[2] == 1 ? divide_up(call.shape.queries, kPlainTile) : 1}};
    Values sums{};
    for (Index index = 0; index < sharing.rows(); ++index) {
      const RowId offset = sharing.id(index);
      const RowId row{own.batch + offset.batch, own.head + offset.head,
                      (own.query + offset.query) * kPlainTile};
      const int cell = key >> call.plan.cell_shift;
      if (((cells_at(call.plan, row, cell / 32).seen >> (cell % 32)) & 1U) == 0) continue;
      const Tile tile{
          static_cast<Key>(row.head), static_cast<Key>(row.query), key,
          kIsPartial | kHasOptions | (block_at(call.plan, row).is_biased ? kIsBiased : 0)};
      const TileGradients<T, Owner::kKeys> found(
          pass, row.batch, tile, tiles, [&](const auto& /*pairs*/, const Values& gradients) {
            Values::for_each(
                [&](int at, int column) { sums.at[at][column] += gradients.at[at][column]; });
          });
    }
    if (bias.shape[2] == 1) {
      MASKWISE_UNROLLED
      for (auto& of_key : sums.at) {
        T total = 0;
        MASKWISE_UNROLLED
        for (const T sum : of_key) total += sum;
        of_key[0] = sum_of_lanes<4>(total);
      }
    }
    const Tile tile{static_cast<Key>(own.head), static_cast<Key>(own.query * kPlainTile), key, 0};
    tiles.template pairs<Owner::kKeys>(call, own.batch, tile)
        .template for_each_entry<T>(bias, [&](int row, int column, T& entry) {
          if (bias.shape[2] > 1 || (column == 0 && Values::first_column() == 0))
            entry = sums.at[row][column];
        });
  }
};

}  // namespace

void backward_plainly(const Stream& stream, const Backward& pass, Owner owner) {
  const Index blocks = blocks_of<kPlainTile>(pass.call, owner).count();
  with_sum_type(pass.call.q.dtype, [&]<class T>(T) {
    owner == Owner::kKeys
        ? launch<PlainBackward<T, Owner::kKeys>>(stream, blocks, sizeof(PlainTiles<T>), pass)
        : launch<PlainBackward<T, Owner::kQueries>>(stream, blocks, sizeof(PlainTiles<T>), pass);
  });
}

void sum_bias_gradient(const Stream& stream, const Backward& pass) {
  const Tensor& bias = pass.bias_gradient;
  with_sum_type(pass.call.q.dtype, [&]<class T>(T) {
    const Index blocks =
        SumBiasGradient<T>::tile_rows(bias).rows() * divide_up(bias.shape[3], kPlainTile);
    launch<SumBiasGradient<T>>(stream, blocks, sizeof(PlainTiles<T>), pass);
  });
}

}  // namespace maskwise::detail::gpu
