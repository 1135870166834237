// The backward pass on the tensor cores; sides.h has its terms. The owner's tokens are the rows of
// every product, so weights and gradients go from one to the next in registers. The next visitors
// arrive during the last products of these.
//
// The keys' kernel can also add up the queries' gradients, in any order. Otherwise the queries'
// kernel repeats two of its products to get them.
#include "cuda/kernels/pairs.h"
#include "cuda/kernels/sides.h"
#include "cuda/kernels/tensor_launch.h"
#include "cuda/kernels/tensor_products.h"

namespace maskwise::detail::gpu {
namespace {

template <class Element, int kWidth, Owner kOwner>
struct TensorBackward {
  using Arguments = Backward;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr bool kByKey = kOwner == Owner::kKeys;

  // The two owned tiles take up to 64 KiB. Past 256 bytes a row, that is half as many tokens: two
  // warps then make the same scores, and each keeps half of the features.
  static constexpr int kRowBytes = kWidth * sizeof(Element);
  static constexpr int kParts = kRowBytes <= 256 ? 1 : 2;
  static constexpr int kOwned = 16 * kWarps / kParts;
  static constexpr int kWarpWidth = kWidth / kParts;
  // As many as fit in the rest of 96 KiB: three tiles of theirs, and one of gradients.
  static constexpr int kSpareBytes = (96 << 10) - (2 * kOwned * kRowBytes);
  static constexpr int kVisitors = std::bit_floor<unsigned>(
      std::min<int>(kBlockRows, kSpareBytes / ((3 * kRowBytes) + (kOwned * int{sizeof(Element)}))));
  static constexpr int kQueries = kByKey ? kVisitors : kOwned;
  static constexpr int kKeys = kByKey ? kOwned : kVisitors;

  using Owned = SharedTile<Element, kOwned, kWidth>;
  using Visitors = SharedTile<Element, kVisitors, kWidth>;
  using Exchange = SharedTile<Element, kOwned, kVisitors>;
  using Bits = TileBits<kQueries, kKeys>;
  using Sums = Fragment<float, 16, kWarpWidth>;
  using Values = Fragment<float, 16, kVisitors>;
  using Rounded = Weights<Element, 16, kVisitors>;

  // Only the visitors' first tensor is still in use while the next ones arrive, so it has two
  // tiles.
  static constexpr int kValuedAt = 2 * Owned::kBytes;
  static constexpr int kScoredAt = kValuedAt + Visitors::kBytes;
  static constexpr int kExchangeAt = kScoredAt + (2 * Visitors::kBytes);
  static constexpr int kStatesAt = kExchangeAt + (kByKey ? Exchange::kBytes : 0);
  static constexpr int kBitsAt = kStatesAt + (kQueries * sizeof(RowState<float>));
  static constexpr int kSharedBytes = kBitsAt + sizeof(Bits);

  static MASKWISE_DEVICE void start_loading(const Backward& pass, Index batch, const Tile& tile,
                                            Visitors scored, Visitors valued) {
    const Side visitors = side_of(pass, tile, other_than(kOwner));
    const RowId first{batch, visitors.head, visitors.first};
    scored.template start_loading<kThreads>(visitors.scored, first);
    valued.template start_loading<kThreads>(visitors.valued, first);

    constexpr int kPieces = sizeof(RowState<float>) / kCopyBytes;
    static_assert(kQueries * kPieces <= kThreads);
    if (const int piece = thread_index(); piece < kQueries * kPieces) {
      const void* states = states_from<float>(pass, {batch, tile.head, tile.query});
      const int byte = piece * kCopyBytes;
      start_copy(kStatesAt + byte, static_cast<const std::byte*>(states) + byte,
                 kQueries <= kBlockRows || tile.query + (piece / kPieces) < pass.call.plan.queries);
    }
    if (tile.is_partial()) {
      shared_at<Bits>(kBitsAt)->template fill<kThreads>(pass.call.plan, tile.key, [&](int row) {
        return RowId{batch, tile.head, tile.query + row};
      });
    }
  }

  /// Each warp takes 16 features of some queries. The product is the transpose of their gradient,
  /// so that eight lanes add to neighbours, and each addition fills four sectors of memory.
  /// Sums that are not there have no features.
  static MASKWISE_DEVICE void add_to_queries(const Backward& pass, Index batch, const Tile& tile,
                                             Owned keys, Exchange gradients, unsigned warp,
                                             bool is_guarded) {
    constexpr int kSquares = kWidth / 16 * (kVisitors / 16);
    constexpr int kJobQueries = kSquares > kWarps ? std::min(kVisitors, 32) : 16;
    constexpr int kGroups = kVisitors / kJobQueries;
    constexpr int kJobs = kWidth / 16 * kGroups;
    using Sum = Fragment<float, 16, kJobQueries>;
    MASKWISE_UNROLLED_BY(1)
    for (int done = 0; done < kJobs; done += kWarps) {
      const auto feature = static_cast<int>((done + warp) / kGroups * 16);
      const auto first_query = static_cast<int>((done + warp) % kGroups * kJobQueries);
      if (feature >= static_cast<int>(pass.q_sums.shape[3])) return;
      Sum sum{};
      add_transposed_product(sum, keys, feature, gradients, first_query, is_guarded);
      const Key query = tile.query + first_query + Sum::first_column();
      float* sums = reinterpret_cast<float*>(address_of(pass.q_sums, {batch, tile.head, query})) +
                    feature + Sum::first_row();
      const auto add = [&](Key queries_left) {
        Sum::for_each([&](int row, int column) {
          const int ahead = Sum::column_offset(column);
          if (ahead < queries_left)
            atomic_add(sums + (Index{ahead} * kWidth) + Sum::row_offset(row), sum.at[row][column]);
        });
      };
      // Each condition would cost a branch.
      const Key queries = pass.call.plan.queries;
      tile.query + kVisitors <= queries ? add(kJobQueries) : add(queries - query);
    }
  }

  /// Writes `factor` times the sums and the row kernel's, if there are any.
  static MASKWISE_DEVICE void write(Sums& sums, float factor, const Tensor& others,
                                    const Tensor& to, RowId first, int first_feature) {
    MASKWISE_UNROLLED
    for (int row = 0; row < Sums::kRows; ++row) {
      const Index token = first.query + Sums::first_row() + Sums::row_offset(row);
      if (token >= to.shape[2]) continue;
      if (others) {
        const Row other = others.row(first.batch, first.head, token);
        MASKWISE_UNROLLED
        for (int column = 0; column < Sums::kColumns; ++column) {
          const int feature = first_feature + Sums::first_column() + Sums::column_offset(column);
          if (feature < other.size) sums.at[row][column] += other.at<float>(feature);
        }
      }
      store_row<Element>(sums.at[row], factor, to.row(first.batch, first.head, token),
                         first_feature);
    }
  }

  static MASKWISE_DEVICE void run(const Backward& pass) {
    const Call& call = pass.call;
    const RowId first = blocks_of<kOwned>(call, kOwner).first(kOwner);
    const int warp = held_warp_index();
    const int first_row = warp / kParts * 16;
    const int first_feature = warp % kParts * kWarpWidth;
    const Panels<kRowBytes> layout;
    const Owned own_scored{0, layout};
    const Owned own_valued{Owned::kBytes, layout};
    const Visitors valued{kValuedAt, layout};
    const Exchange exchange{kExchangeAt, typename Exchange::Layout()};
    const int exchange_place = Rounded::first_place(first_row);
    const auto state_at = [](int row) { return shared_at<RowState<float>>(kStatesAt)[row]; };

    auto walk = walk_of<kOwner, kOwned, kVisitors>(pass, first);
    Tile tile = walk.next();
    bool own_are_nonfinite = false;
    if (tile.exists()) {
      const Side own = side_of(pass, tile, kOwner);
      own_scored.template start_loading<kThreads>(own.scored, first);
      own_valued.template start_loading<kThreads>(own.valued, first);
      start_loading(pass, first.batch, tile, {kScoredAt, layout}, valued);
      wait_for_copies();
      own_are_nonfinite = sync_block_any(own_scored.template has_nonfinite<kThreads>());
    }

    Sums scored_sums{};
    Sums valued_sums{};  // NOLINT(misc-const-correctness): it is when queries own the tile.
    for (int turn = 0; tile.exists(); turn ^= Visitors::kBytes) {
      const Visitors scored{kScoredAt + turn, layout};
      const Tile next = walk.next();
      wait_for_copies();
      const bool is_guarded = sync_block_any(
          tile.is_partial() && (scored.template has_nonfinite<kThreads>() ||
                                (kByKey && valued.template has_nonfinite<kThreads>())));

      Values weights{};
      Values gradients{};
      add_dots(weights, own_scored, first_row, scored);
      add_dots(gradients, own_valued, first_row, valued);
      const auto pairs = pairs_of<kOwner>(weights, call, first.batch, tile, first_row, state_at);
      pairs.template differentiate<false>(*shared_at<Bits>(kBitsAt), weights, gradients,
                                          [&](const Values& found) {
                                            if (kByKey && pass.bias_gradient && first_feature == 0)
                                              pairs.add_to(pass.bias_gradient, found);
                                          });
      const Rounded rounded(gradients);
      if constexpr (kByKey) {
        if (first_feature == 0) rounded.store(exchange, exchange_place);
        Rounded(weights).add_product(valued_sums, valued, first_feature, is_guarded);
      }
      sync_block();
      if (next.exists())
        start_loading(pass, first.batch, next, {kScoredAt + (turn ^ Visitors::kBytes), layout},
                      valued);

      rounded.add_product(scored_sums, scored, first_feature, is_guarded);
      if constexpr (kByKey) {
        add_to_queries(pass, first.batch, tile, own_scored, exchange, warp, own_are_nonfinite);
      }
      tile = next;
    }

    const RowId rows{first.batch, first.head, first.query + first_row};
    write(scored_sums, call.scale.narrow, kByKey ? pass.k_sums : pass.q_sums,
          kByKey ? pass.k_gradient : pass.q_gradient, rows, first_feature);
    if constexpr (kByKey) {
      write(valued_sums, call.keep_scale.narrow, pass.v_sums, pass.v_gradient, rows, first_feature);
    }
  }
};

template <Owner kOwner, Widths kWidths>
void start(const Stream& stream, const Backward& pass) {
  with_tensor_shape<kWidths>(pass.call, [&]<class Element>(Element, auto width) {
    using Kernel = TensorBackward<Element, decltype(width)::value, kOwner>;
    launch_tiles<Kernel>(stream, blocks_of<Kernel::kOwned>(pass.call, kOwner).count(), pass);
  });
}

}  // namespace

void backward_on_tensor_cores(const Stream& stream, const Backward& pass, Owner owner) {
  owner == Owner::kKeys ? start<Owner::kKeys, Widths::kAll>(stream, pass)
                        : start<Owner::kQueries, Widths::kFew>(stream, pass);
}

}  // namespace maskwise::detail::gpu
