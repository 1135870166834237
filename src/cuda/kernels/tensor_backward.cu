// The backward pass on the tensor cores; sides.h has its terms. The owner's tokens are the rows of
// every product, so weights and gradients go from one to the next in registers. The next visitors
// arrive while these are worked on.
//
// The keys' kernel can also add up the queries' gradients, in any order. Otherwise the queries'
// kernel repeats two of its products to get them.
#include "cuda/kernels/pairs.h"
#include "cuda/kernels/sides.h"
#include "cuda/kernels/tensor_tiles.h"

namespace maskwise::detail::gpu {
namespace {

template <class Half, int kWidth, Owner kOwner>
struct TensorBackward {
  using Arguments = Backward;
  static constexpr int kThreads = kTensorThreads;
  static constexpr bool kByKey = kOwner == Owner::kKeys;

  // A warp's two sums of 16 x 128 take half of its registers. For wider heads, two warps make the
  // same scores, and each keeps half of the features.
  static constexpr int kWarpWidth = std::min(kWidth, 128);
  static constexpr int kParts = kWidth / kWarpWidth;
  static constexpr int kOwned = 64 / kParts;
  static constexpr int kVisitors = 4096 / kWidth;
  static constexpr int kQueries = kByKey ? kVisitors : kOwned;

  using Owned = SharedTile<kOwned, kWidth>;
  using Visitors = SharedTile<kVisitors, kWidth>;
  using Exchange = SharedTile<kOwned, kVisitors>;
  using Bits = TileBits<kQueries, kByKey ? kOwned : kVisitors>;
  using Sums = Fragment<float, 16, kWarpWidth>;
  using TilePairs = Pairs<float, kOwner, 16, kVisitors>;
  using Values = typename TilePairs::Values;
  using Left = Operand<16, kVisitors>;

  /// What one tile's visitors bring, in shared memory. There are two.
  struct Stage {
    static constexpr int kStateBytes = kQueries * sizeof(RowState<float>);
    static constexpr int kBytes = (2 * Visitors::kBytes) + kStateBytes + sizeof(Bits);

    int offset;

    constexpr Visitors scored() const { return {offset}; }
    constexpr Visitors valued() const { return {offset + Visitors::kBytes}; }
    constexpr int states() const { return offset + (2 * Visitors::kBytes); }
    MASKWISE_DEVICE Bits& bits() const { return *shared_at<Bits>(states() + kStateBytes); }
  };

  static constexpr int kExchangeAt = 2 * Owned::kBytes;
  static constexpr int kStagesAt = kExchangeAt + (kByKey ? Exchange::kBytes : 0);
  static constexpr int kSharedBytes = kStagesAt + (2 * Stage::kBytes);
  static_assert(kSharedBytes <= kMostSharedBytes && Stage::kBytes % kCopyBytes == 0);

  static MASKWISE_DEVICE void start_loading(const Backward& pass, Index batch, const Tile& tile,
                                            Stage stage) {
    const Side visitors = side_of(pass, tile, other_than(kOwner));
    stage.scored().start_loading(visitors.scored, batch, visitors.head, visitors.first);
    stage.valued().start_loading(visitors.valued, batch, visitors.head, visitors.first);
    static_assert(Stage::kStateBytes <= kThreads * kCopyBytes);
    if (const int byte = thread_index() * kCopyBytes; byte < Stage::kStateBytes) {
      const void* states = states_from<float>(pass, {batch, tile.head, tile.query});
      start_copy(stage.states() + byte, static_cast<const std::byte*>(states) + byte, kCopyBytes);
    }
    if (tile.is_partial)
      stage.bits().template fill<kThreads>(pass.call.plan, batch, tile, [](int) { return true; });
  }

  /// The keys' warps pass their score gradients through shared memory, and each then takes a
  /// quarter of the features of all the visiting queries.
  static MASKWISE_DEVICE void add_to_queries(const Backward& pass, Index batch, const Tile& tile,
                                             const Left& gradients, bool is_guarded) {
    constexpr Exchange kExchange{kExchangeAt};
    if (warp_index() % kParts == 0) {
      Fragment<float, 16, kVisitors / 2>::for_each([&](int row, int pair) {
        const int key =
            (warp_index() / kParts * 16) + Values::first_row() + Values::row_offset(row);
        *shared_at<std::uint32_t>(kExchange.at(key, Values::first_column() + (8 * pair))) =
            gradients.squares[pair / 2][0][(pair % 2 * 2) + row];
      });
    }
    sync_block();
    using Shares = Fragment<float, 16, kWidth / 4>;
    const int first_feature = warp_index() * (kWidth / 4);
    const auto scale = static_cast<float>(pass.call.scale);
    MASKWISE_UNROLLED_BY(1)
    for (int first_query = 0; first_query < kVisitors; first_query += 16) {
      Operand<16, kOwned> transposed;
      MASKWISE_UNROLLED
      for (int k = 0; k < kOwned / 16; ++k) {
        kExchange.template load_square<true, Corners::kAcrossFirst>(transposed.squares[k][0],
                                                                    16 * k, first_query);
      }
      Shares shares{};
      add_product<Half>(shares, transposed, Owned{0}, first_feature, is_guarded);
      MASKWISE_UNROLLED
      for (int row = 0; row < Shares::kRows; ++row) {
        const Key query = tile.query + first_query + Shares::first_row() + Shares::row_offset(row);
        if (query >= pass.call.plan.queries) continue;
        auto* sums = reinterpret_cast<float*>(pass.q_sums.row(batch, tile.head, query).data);
        MASKWISE_UNROLLED
        for (int column = 0; column < Shares::kColumns; column += 2) {
          const int feature =
              first_feature + Shares::first_column() + Shares::column_offset(column);
          if (feature >= pass.q_sums.shape[3]) continue;  // Rows are padded to an even size.
          atomic_add_two(sums + feature, shares.at[row][column] * scale,
                         shares.at[row][column + 1] * scale);
        }
      }
    }
  }

  /// Writes `factor` times the sums, plus the row kernel's if there are any.
  static MASKWISE_DEVICE void write(Sums& sums, float factor, const Tensor& others,
                                    const Tensor& to, RowId first, int first_feature) {
    MASKWISE_UNROLLED
    for (int row = 0; row < Sums::kRows; ++row) {
      const Index token = first.query + Sums::first_row() + Sums::row_offset(row);
      if (token >= to.shape[2]) continue;
      const auto* other =
          reinterpret_cast<const float*>(others.row(first.batch, first.head, token).data);
      MASKWISE_UNROLLED
      for (int column = 0; column < Sums::kColumns; ++column) {
        const int feature = first_feature + Sums::first_column() + Sums::column_offset(column);
        sums.at[row][column] =
            (sums.at[row][column] * factor) + (feature < others.shape[3] ? other[feature] : 0);
      }
      store_row<Half>(sums.at[row], 1, to.row(first.batch, first.head, token), first_feature);
    }
  }

  static MASKWISE_DEVICE void run(const Backward& pass) {
    const Call& call = pass.call;
    const RowId first = blocks_of<kOwned>(call, kOwner).first(kOwner);
    const int first_row = warp_index() / kParts * 16;
    const int first_feature = warp_index() % kParts * kWarpWidth;
    constexpr Owned kScored{0};
    constexpr Owned kValued{Owned::kBytes};

    auto walk = walk_of<kOwner, kOwned, kVisitors>(pass, first);
    Tile tile = walk.next();
    bool own_are_nonfinite = false;
    if (tile.exists()) {
      const Side own = side_of(pass, tile, kOwner);
      kScored.start_loading(own.scored, first.batch, own.head, own.first);
      kValued.start_loading(own.valued, first.batch, own.head, own.first);
      start_loading(pass, first.batch, tile, {kStagesAt});
      wait_for_copies();
      own_are_nonfinite = sync_block_any(kScored.template has_nonfinite<Half>());
    }

    Sums scored_sums{};
    Sums valued_sums{};  // NOLINT(misc-const-correctness): it is when queries own the tile.
    for (int turn = 0; tile.exists(); turn ^= 1) {
      const Stage stage{kStagesAt + (turn * Stage::kBytes)};
      const Tile next = walk.next();
      wait_for_copies();
      const bool is_guarded = sync_block_any(
          tile.is_partial && (stage.scored().template has_nonfinite<Half>() ||
                              (kByKey && stage.valued().template has_nonfinite<Half>())));
      if (next.exists())
        start_loading(pass, first.batch, next, {kStagesAt + ((turn ^ 1) * Stage::kBytes)});

      Values weights{};
      Values gradients{};
      add_dots<Half>(weights, kScored, first_row, stage.scored());
      add_dots<Half>(gradients, kValued, first_row, stage.valued());
      const TilePairs pairs(call, first.batch, tile, first_row,
                            shared_at<RowState<float>>(stage.states()));
      pairs.template differentiate<false>(stage.bits(), weights, gradients,
                                          [&](const Values& found) {
                                            if (kByKey && pass.bias_gradient && first_feature == 0)
                                              pairs.add_to(pass.bias_gradient, found);
                                          });
      const Left packed = Left::template from<Half>(gradients);
      if constexpr (kByKey) {
        add_product<Half>(valued_sums, Left::template from<Half>(weights), stage.valued(),
                          first_feature, is_guarded);
      }
      add_product<Half>(scored_sums, packed, stage.scored(), first_feature, is_guarded);
      if constexpr (kByKey) {
        if (pass.q_sums) add_to_queries(pass, first.batch, tile, packed, own_are_nonfinite);
      }
      tile = next;
    }

    const RowId rows{first.batch, first.head, first.query + first_row};
    write(scored_sums, static_cast<float>(call.scale), kByKey ? pass.k_sums : pass.q_sums,
          kByKey ? pass.k_gradient : pass.q_gradient, rows, first_feature);
    if constexpr (kByKey) {
      write(valued_sums, static_cast<float>(call.keep_scale), pass.v_sums, pass.v_gradient, rows,
            first_feature);
    }
  }
};

template <class Half, int kWidth, Owner kOwner>
void start(const Stream& stream, const Backward& pass) {
  using Kernel = TensorBackward<Half, kWidth, kOwner>;
  launch<Kernel>(stream, blocks_of<Kernel::kOwned>(pass.call, kOwner).count(), Kernel::kSharedBytes,
                 pass);
}

}  // namespace

void backward_on_tensor_cores(const Stream& stream, const Backward& pass, Owner owner) {
  with_tensor_shape(pass.call, [&]<class Half>(Half, auto width) {
    constexpr int kWidth = decltype(width)::value;
    owner == Owner::kKeys ? start<Half, kWidth, Owner::kKeys>(stream, pass)
                          : start<Half, kWidth, Owner::kQueries>(stream, pass);
  });
}

}  // namespace maskwise::detail::gpu
