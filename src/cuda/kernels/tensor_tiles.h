// Tiles of 16-bit numbers in shared memory, and their products on the tensor cores.
#pragma once

#include "cuda/kernels.h"
#include "cuda/kernels/fragment.h"

namespace maskwise::detail::gpu {

inline constexpr int kTensorThreads = 128;
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

/// The exponent bits of both halves of a word.
template <class Half>
inline constexpr std::uint32_t kExponents =
    std::is_same_v<Half, BFloat16> ? 0x7f807f80U : 0x7c007c00U;

/// The top bit of each half that is an infinity or a NaN: one more overflows its exponent.
template <class Half>
MASKWISE_DEVICE std::uint32_t nonfinite_tops(std::uint32_t halves) {
  return ((halves & kExponents<Half>)+(0x80008000U - kExponents<Half>)) & 0x80008000U;
}

/// Which corner of a square comes after the upper left one. The lower right one is last.
enum class Corners : std::uint8_t { kDownFirst, kAcrossFirst };

template <int kTileRows, int kWidth>
struct SharedTile {
  /// Eight rows in a row then lie on different banks, with no swizzle to compute.
  static constexpr int kPitch = (2 * kWidth) + kCopyBytes;
  static constexpr int kBytes = kTileRows * kPitch;

  int offset;

  constexpr int at(int row, int column) const { return offset + (row * kPitch) + (2 * column); }

  /// Starts to copy a head's rows from `first` on. What lies outside the tensor is zero.
  MASKWISE_DEVICE void start_loading(const Tensor& tensor, Index batch, Index head,
                                     Key first) const {
    const Place own;
    const int bytes =
        std::clamp(2 * (static_cast<int>(tensor.shape[3]) - own.column), 0, int{kCopyBytes});
    const Key rows_left = static_cast<Key>(tensor.shape[2]) - first - own.row;
    const std::byte* from = tensor.row(batch, head, first + own.row).data + (2 * own.column);
    MASKWISE_UNROLLED
    for (int row = 0; row < kTileRows; row += kRowsAtOnce) {
      const bool is_inside = row < rows_left && bytes > 0;
      start_copy(at(own.row + row, own.column), is_inside ? from : tensor.data,
                 is_inside ? bytes : 0);
      from += kRowsAtOnce * tensor.strides[2];
    }
  }

  /// Of the pieces that this thread copied, and so needs no barrier.
  template <class Half>
  MASKWISE_DEVICE bool has_nonfinite() const {
    struct alignas(kCopyBytes) Piece {
      std::uint32_t words[4];
    };
    const Place own;
    std::uint32_t found = 0;
    MASKWISE_UNROLLED_BY(2)
    for (int row = 0; row < kTileRows; row += kRowsAtOnce) {
      const Piece piece = *shared_at<Piece>(at(own.row + row, own.column));
      MASKWISE_UNROLLED
      for (const std::uint32_t word : piece.words) found |= nonfinite_tops<Half>(word);
    }
    return found != 0;
  }

  /// The 16 x 16 square from a row and a column, as four matrices. An operand's registers must be
  /// neighbours, so the right order saves moving them.
  template <bool kTransposed, Corners kOrder = Corners::kDownFirst>
  MASKWISE_DEVICE void load_square(std::uint32_t (&to)[4], int row, int column) const {
    const int first = lane_index() & 8;
    const int second = (lane_index() & 16) / 2;
    const int own = kOrder == Corners::kDownFirst ? at(first, second) : at(second, first);
    load_matrices<kTransposed>(to, own + (((lane_index() & 7) + row) * kPitch) + (2 * column));
  }

 private:
  static constexpr int kPiecesInRow = 2 * kWidth / kCopyBytes;
  static constexpr int kRowsAtOnce = kTensorThreads / kPiecesInRow;

  /// Of the first piece that a thread copies.
  struct Place {
    unsigned thread = thread_index_afresh();
    int row = static_cast<int>(thread / kPiecesInRow);
    int column = static_cast<int>(thread % kPiecesInRow) * (kCopyBytes / 2);

    MASKWISE_DEVICE Place() {}  // NOLINT(modernize-use-equals-default): it runs on the GPU.
  };
};

/// products += left right^T, over all their columns, for the rows of `left` from `first_row`.
template <class Half, int kRows, int kColumns, int kLeftRows, int kWidth>
MASKWISE_DEVICE void add_dots(Fragment<float, kRows, kColumns>& products,
                              SharedTile<kLeftRows, kWidth> left, int first_row,
                              SharedTile<kColumns, kWidth> right) {
  MASKWISE_UNROLLED
  for (int feature = 0; feature < kWidth; feature += 16) {
    std::uint32_t a[kRows / 16][4];
    MASKWISE_UNROLLED
    for (int m = 0; m < kRows / 16; ++m)
      left.template load_square<false>(a[m], first_row + (16 * m), feature);
    MASKWISE_UNROLLED
    for (int n = 0; n < kColumns / 16; ++n) {
      std::uint32_t b[4];
      right.template load_square<false, Corners::kAcrossFirst>(b, 16 * n, feature);
      MASKWISE_UNROLLED
      for (int m = 0; m < kRows / 16; ++m) {
        float* upper = products.at[2 * m] + (4 * n);
        float* lower = products.at[(2 * m) + 1] + (4 * n);
        multiply_add<Half>(upper, lower, a[m], b[0], b[1]);
        multiply_add<Half>(upper + 2, lower + 2, a[m], b[2], b[3]);
      }
    }
  }
}

/// A warp's matrix of 16-bit numbers, as the left operand of a product.
template <int kRows, int kDepth>
struct Operand {
  std::uint32_t squares[kDepth / 16][kRows / 16][4];

  template <class Half>
  static MASKWISE_DEVICE Operand from(const Fragment<float, kRows, kDepth>& values) {
    Operand operand;
    Fragment<float, kRows, kDepth / 2>::for_each([&](int row, int pair) {
      operand.squares[pair / 2][row / 2][(pair % 2 * 2) + (row % 2)] =
          pack<Half>(values.at[row][2 * pair], values.at[row][(2 * pair) + 1]);
    });
    return operand;
  }

  template <class Change>
  MASKWISE_DEVICE void change(const Change& changed) {
    Fragment<float, kRows, kDepth / 2>::for_each([&](int row, int pair) {
      std::uint32_t& both = squares[pair / 2][row / 2][(pair % 2 * 2) + (row % 2)];
      both = changed(both);
    });
  }
};

/// Calls `use(upper, lower, a, b0, b1)` with the operands of each `multiply_add` of a product.
/// A rare one is held back from loading ahead, which would cost the whole kernel registers.
template <bool kIsRare, int kRows, int kColumns, int kDepth, int kWidth, class Use>
MASKWISE_DEVICE void for_each_step(Fragment<float, kRows, kColumns>& sums,
                                   const Operand<kRows, kDepth>& left,
                                   SharedTile<kDepth, kWidth> right, int first_column,
                                   const Use& use) {
  MASKWISE_UNROLLED
  for (int k = 0; k < kDepth / 16; ++k) {
    MASKWISE_UNROLLED
    for (int n = 0; n < kColumns / 16; ++n) {
      std::uint32_t b[4];
      if constexpr (kIsRare) sync_warp();
      right.template load_square<true>(b, 16 * k, first_column + (16 * n));
      MASKWISE_UNROLLED
      for (int part = 0; part < kRows / 8; ++part) {
        const int m = part / 2;
        const int side = part % 2 * 2;
        use(sums.at[2 * m] + (4 * n) + side, sums.at[(2 * m) + 1] + (4 * n) + side,
            left.squares[k][m], b[side], b[side + 1]);
      }
    }
  }
}

/// sums += left right, for the columns of `right` from `first_column`.
///
/// It must be guarded if a kLeftOut may meet an infinity or a NaN. Those then count as 0, and a
/// second product finds the sums in which other entries met one, to make them NaN.
template <class Half, class Sums, class Left, class Right>
MASKWISE_DEVICE void add_product(Sums& sums, Left left, Right right, int first_column,
                                 bool is_guarded) {
  using Pair = std::uint32_t;
  if (!is_guarded) {
    for_each_step<false>(sums, left, right, first_column,
                         [](float* upper, float* lower, const auto& a, Pair b0, Pair b1) {
                           multiply_add<Half>(upper, lower, a, b0, b1);
                         });
    return;
  }
  const auto finite = [](Pair b) { return b & ~((nonfinite_tops<Half>(b) >> 15U) * 0xffffU); };
  for_each_step<true>(sums, left, right, first_column,
                      [&](float* upper, float* lower, const auto& a, Pair b0, Pair b1) {
                        multiply_add<Half>(upper, lower, a, finite(b0), finite(b1));
                      });
  // 0x4000 is 2 in both types.
  left.change([](Pair a) {
    return ((a & 0xffffU) != 0x8000U ? 0x4000U : 0) | ((a >> 16U) != 0x8000U ? 0x40000000U : 0);
  });
  for_each_step<true>(sums, left, right, first_column,
                      [](float* upper, float* lower, const auto& a, Pair b0, Pair b1) {
                        float met[4] = {};
                        multiply_add<Half>(met, met + 2, a, nonfinite_tops<Half>(b0) >> 1U,
                                           nonfinite_tops<Half>(b1) >> 1U);
                        MASKWISE_UNROLLED
                        for (int part = 0; part < 4; ++part) {
                          float* results = part < 2 ? upper : lower;
                          if (met[part] > 0) results[part % 2] = kNaN;
                        }
                      });
}

/// Writes `factor` times a lane's part of a matrix row, whose first column is `first` of `to`.
template <class Half, int kColumns>
MASKWISE_DEVICE void store_row(const float (&values)[kColumns], float factor, const Row& to,
                               int first) {
  const bool is_paired = to.stride == 2 && reinterpret_cast<std::uintptr_t>(to.data) % 4 == 0;
  MASKWISE_UNROLLED
  for (int pair = 0; pair < kColumns / 2; ++pair) {
    const int column = first + (8 * pair) + (lane_index() % 4 * 2);
    const std::uint32_t both =
        pack<Half>(values[2 * pair] * factor, values[(2 * pair) + 1] * factor);
    if (is_paired && column + 1 < to.size) {
      to.at<std::uint32_t>(column) = both;
      continue;
    }
    if (column < to.size) to.at<std::uint16_t>(column) = static_cast<std::uint16_t>(both);
    if (column + 1 < to.size)
      to.at<std::uint16_t>(column + 1) = static_cast<std::uint16_t>(both >> 16U);
  }
}

/// Calls `use(Half{}, width)` for a call's dtype and the narrowest tile that holds its heads.
template <class Use>
void with_tensor_shape(const Call& call, const Use& use) {
  const auto with_width = [&](auto half) {
    const Index size = std::max(call.q.shape[3], call.v.shape[3]);
    if (size <= 64) return use(half, std::integral_constant<int, 64>{});
    if (size <= 128) return use(half, std::integral_constant<int, 128>{});
    return use(half, std::integral_constant<int, kWidestTensorHead>{});
  };
  call.q.dtype == DType::kBFloat16 ? with_width(BFloat16{}) : with_width(Float16{});
}

}  // namespace maskwise::detail::gpu
