// Tiles of 16-bit numbers in shared memory, and their products on the tensor cores.
#pragma once

#include "cuda/kernels.h"
#include "cuda/kernels/fragment.h"

namespace maskwise::detail::gpu {

inline constexpr int kTensorThreads = 128;

/// The exponent bits of both halves of a word.
template <class Half>
inline constexpr std::uint32_t kExponents =
    std::is_same_v<Half, BFloat16> ? 0x7f807f80U : 0x7c007c00U;

/// The top bit of each half that is an infinity or a NaN: one more overflows its exponent.
template <class Half>
MASKWISE_DEVICE std::uint32_t nonfinite_tops(std::uint32_t halves) {
  return ((halves & kExponents<Half>)+(0x80008000U - kExponents<Half>)) & 0x80008000U;
}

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
    const int bytes =
        std::clamp(2 * (static_cast<int>(tensor.shape[3]) - own_column()), 0, int{kCopyBytes});
    const Key rows_left = static_cast<Key>(tensor.shape[2]) - first - own_row();
    const std::byte* from = tensor.row(batch, head, first + own_row()).data + (2 * own_column());
    MASKWISE_UNROLLED
    for (int row = 0; row < kTileRows; row += kRowsAtOnce) {
      const bool is_inside = row < rows_left && bytes > 0;
      start_copy(at(own_row() + row, own_column()), is_inside ? from : tensor.data,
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
    std::uint32_t found = 0;
    MASKWISE_UNROLLED_BY(2)
    for (int row = 0; row < kTileRows; row += kRowsAtOnce) {
      const Piece piece = *shared_at<Piece>(at(own_row() + row, own_column()));
      MASKWISE_UNROLLED
      for (const std::uint32_t word : piece.words) found |= nonfinite_tops<Half>(word);
    }
    return found != 0;
  }

  /// The 16 x 16 square from a row and a column, as four matrices: upper left, lower left, upper
  /// right, lower right.
  template <bool kTransposed>
  MASKWISE_DEVICE void load_square(std::uint32_t (&to)[4], int row, int column) const {
    load_matrices<kTransposed>(
        to, at(lane_index() % 16, lane_index() / 16 * 8) + (row * kPitch) + (2 * column));
  }

 private:
  static constexpr int kPiecesInRow = 2 * kWidth / kCopyBytes;
  static constexpr int kRowsAtOnce = kTensorThreads / kPiecesInRow;

  static MASKWISE_DEVICE int own_row() { return thread_index() / kPiecesInRow; }
  static MASKWISE_DEVICE int own_column() {
    return thread_index() % kPiecesInRow * (kCopyBytes / 2);
  }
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
      right.template load_square<false>(b, 16 * n, feature);
      MASKWISE_UNROLLED
      for (int m = 0; m < kRows / 16; ++m) {
        float* upper = products.at[2 * m] + (4 * n);
        float* lower = products.at[(2 * m) + 1] + (4 * n);
        multiply_add<Half>(upper, lower, a[m], b[0], b[2]);
        multiply_add<Half>(upper + 2, lower + 2, a[m], b[1], b[3]);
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
};

/// As `multiply_add`, but a kLeftOut in `a` is not spoilt by an infinity or a NaN in b. Where other
/// entries meet one, the sum becomes NaN.
template <class Half>
MASKWISE_DEVICE void multiply_add_guarded(float* upper, float* lower, const std::uint32_t (&a)[4],
                                          std::uint32_t b0, std::uint32_t b1) {
  const auto halves_of = [](std::uint32_t tops) { return (tops >> 15U) * 0xffffU; };
  const std::uint32_t bad0 = nonfinite_tops<Half>(b0);
  const std::uint32_t bad1 = nonfinite_tops<Half>(b1);
  multiply_add<Half>(upper, lower, a, b0 & ~halves_of(bad0), b1 & ~halves_of(bad1));
  // 0x4000 is 2 in both types.
  std::uint32_t counted[4];
  MASKWISE_UNROLLED
  for (int part = 0; part < 4; ++part) {
    counted[part] = ((a[part] & 0xffffU) != 0x8000U ? 0x4000U : 0) |
                    ((a[part] >> 16U) != 0x8000U ? 0x40000000U : 0);
  }
  float meetings[4] = {};
  multiply_add<Half>(meetings, meetings + 2, counted, bad0 >> 1U, bad1 >> 1U);
  MASKWISE_UNROLLED
  for (int part = 0; part < 4; ++part) {
    if (meetings[part] > 0)
      (part < 2 ? upper : lower)[part % 2] = std::numeric_limits<float>::quiet_NaN();
  }
}

template <class Half, bool kGuarded, int kRows, int kColumns, int kDepth, int kWidth>
MASKWISE_DEVICE void add_product_with(Fragment<float, kRows, kColumns>& sums,
                                      const Operand<kRows, kDepth>& left,
                                      SharedTile<kDepth, kWidth> right, int first_column) {
  MASKWISE_UNROLLED
  for (int k = 0; k < kDepth / 16; ++k) {
    MASKWISE_UNROLLED
    for (int n = 0; n < kColumns / 16; ++n) {
      std::uint32_t b[4];
      right.template load_square<true>(b, 16 * k, first_column + (16 * n));
      MASKWISE_UNROLLED
      for (int part = 0; part < kRows / 8; ++part) {
        const int m = part / 2;
        const int side = part % 2 * 2;
        float* upper = sums.at[2 * m] + (4 * n) + side;
        float* lower = sums.at[(2 * m) + 1] + (4 * n) + side;
        if constexpr (kGuarded) {
          multiply_add_guarded<Half>(upper, lower, left.squares[k][m], b[side], b[side + 1]);
        } else {
          multiply_add<Half>(upper, lower, left.squares[k][m], b[side], b[side + 1]);
        }
      }
    }
  }
}

/// sums += left right, for the columns of `right` from `first_column`. It must be guarded if a
/// kLeftOut may meet an infinity or a NaN.
template <class Half, class Sums, class Left, class Right>
MASKWISE_DEVICE void add_product(Sums& sums, const Left& left, Right right, int first_column,
                                 bool is_guarded) {
  if (is_guarded) {
    add_product_with<Half, true>(sums, left, right, first_column);
  } else {
    add_product_with<Half, false>(sums, left, right, first_column);
  }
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
