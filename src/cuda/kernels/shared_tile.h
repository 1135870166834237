// A tile of a tensor's rows in shared memory: how it gets there, and from there into registers.
//
// Its elements are BFloat16, Float16, or floats that will be multiplied as TF32.
#pragma once

#include "cuda/kernels.h"
#include "cuda/kernels/fragment.h"

namespace maskwise::detail::gpu {

/// The top bit of each element of a word that is an infinity or a NaN, or will be rounded to one:
/// one more overflows its exponent.
template <class Element>
MASKWISE_DEVICE Word nonfinite_tops(Word word) {
  if constexpr (std::is_same_v<Element, float>) {
    return ((word & 0x7fffffffU) + 0x00801000U) & 0x80000000U;
  } else {
    constexpr Word kExponents = std::is_same_v<Element, BFloat16> ? 0x7f807f80U : 0x7c007c00U;
    return ((word & kExponents) + (0x80008000U - kExponents)) & 0x80008000U;
  }
}

/// How many terms of each sum one tensor-core instruction adds.
template <class Element>
inline constexpr int kStep = 32 / sizeof(Element);

/// Which corner of a square comes after the upper left one. The lower right one is last.
enum class Corners : std::uint8_t { kDownFirst, kAcrossFirst };

/// Rows are cut into panels of up to 128 bytes, which lie one after another. Within a panel, the
/// row's number shuffles its pieces of 16 bytes, so that the same piece of any eight rows in a row
/// lies on different banks. Padding would do that too, but costs sm_86 its second thread block.
///
/// A thread makes one of these before its main loop, for all tiles with such rows.
template <int kRowBytes>
struct Panels {
  static constexpr int kBytes = std::min(128, kRowBytes & -kRowBytes);
  static constexpr int kPieces = kBytes / kCopyBytes;

  static constexpr int at(unsigned row, unsigned byte) {
    return static_cast<int>((row * kBytes) + (byte ^ (row / (8 / kPieces) % kPieces * kCopyBytes)));
  }

  MASKWISE_DEVICE explicit Panels(unsigned lane = lane_index(), unsigned thread = thread_index())
      : down_first(held(at(lane & 15U, lane & 16U))),
        across_first(held(at((lane & 7U) + ((lane & 16U) / 2), (lane & 8U) * 2))),
        copied(held(at(thread / kPieces, thread % kPieces * kCopyBytes))) {}

  // The row of a matrix that the lane names to `load_matrices`, for each order of Corners.
  int down_first;
  int across_first;
  int copied;  // The first piece that the thread copies.
};

template <class Element, int kTileRows, int kWidth>
struct SharedTile {
  static constexpr int kRowBytes = kWidth * sizeof(Element);
  static constexpr int kBytes = kTileRows * kRowBytes;
  using Layout = Panels<kRowBytes>;

  int offset;  // A multiple of 128.
  Layout layout;

  /// The place that is a multiple of 8 rows, and some columns, on from one in the first panel.
  /// Their bytes share no bit with the place's own column.
  constexpr int beyond(int place, int rows, int columns) const {
    const unsigned bytes = columns * kSize;
    return offset + (place ^ static_cast<int>(bytes % kPanel)) + (rows * kPanel) +
           (static_cast<int>(bytes / kPanel) * kPanel * kTileRows);
  }

  /// Starts to copy a head's rows from `first` on. What lies outside the tensor is zero.
  template <int kThreads>
  MASKWISE_DEVICE void start_loading(const Tensor& tensor, RowId first) const {
    const Place<kThreads> own;
    const auto token = static_cast<Key>(first.query) + own.row;
    const Key rows_left = static_cast<Key>(tensor.shape[2]) - token;
    const std::byte* from = address_of(tensor, {first.batch, first.head, token}) + own.byte;
    own.for_each_row([&](int row) {
      start_row(own, row, tensor, from, row < rows_left);
      from += own.kRowsAtOnce * tensor.strides[2];
    });
  }

  /// The same for rows that `row_of(number)` names, one by one.
  template <int kThreads, class RowOf>
  MASKWISE_DEVICE void start_gathering(const Tensor& tensor, const RowOf& row_of) const {
    const Place<kThreads> own;
    own.for_each_row([&](int row) {
      const RowId id = row_of(own.row + row);
      start_row(own, row, tensor, address_of(tensor, id) + own.byte, id.query < tensor.shape[2]);
    });
  }

  /// Of the pieces that this thread copied, and so needs no barrier.
  template <int kThreads>
  MASKWISE_DEVICE bool has_nonfinite() const {
    struct alignas(kCopyBytes) Piece {
      Word words[4];
    };
    const Place<kThreads> own;
    Word found = 0;
    MASKWISE_UNROLLED_BY(1)
    for (int row = 0; row < kTileRows; row += own.kRowsAtOnce) {
      if (own.kRowsAtOnce > kTileRows && own.row >= kTileRows) break;
      MASKWISE_UNROLLED
      for (int byte = 0; byte < kRowBytes; byte += kPanel) {
        const Piece piece = *shared_at<Piece>(beyond(layout.copied, row, byte / kSize));
        MASKWISE_UNROLLED
        for (const Word word : piece.words) found |= nonfinite_tops<Element>(word);
      }
    }
    return found != 0;
  }

  /// Loads 16 rows of one step's columns, as four matrices. An operand's registers must be
  /// neighbours, so the right order saves moving them.
  template <Corners kOrder>
  MASKWISE_DEVICE void load_rows(Word (&to)[4], int row, int column) const {
    load_matrices<false>(to, beyond(lane_place<kOrder>(), row, column));
  }

  /// Loads 16 columns of one step's rows, transposed. For floats, the step's even rows come first,
  /// and then its odd ones, which is the order that a Fragment's columns have.
  template <Corners kOrder>
  MASKWISE_DEVICE void load_columns(Word (&to)[4], int row, int column) const {
    if constexpr (std::is_same_v<Element, float>) {
      MASKWISE_UNROLLED
      for (int corner = 0; corner < 4; ++corner) {
        const int down = kOrder == Corners::kDownFirst ? corner % 2 : corner / 2;
        const int across = kOrder == Corners::kDownFirst ? corner / 2 : corner % 2;
        const int own = Layout::at((lane_index() % 4 * 2) + down, lane_index() / 4 * kSize);
        to[corner] = *shared_at<Word>(beyond(own, row, column + (8 * across)));
      }
    } else {
      load_matrices<true>(to, beyond(lane_place<kOrder>(), row, column));
    }
  }

 private:
  static constexpr int kSize = sizeof(Element);
  static constexpr int kPanel = Layout::kBytes;
  static constexpr int kPieces = Layout::kPieces;

  template <Corners kOrder>
  constexpr int lane_place() const {
    return kOrder == Corners::kDownFirst ? layout.down_first : layout.across_first;
  }

  /// Of the first piece that a thread copies. It copies that piece of each panel.
  template <int kThreads>
  struct Place {
    static constexpr int kRowsAtOnce = kThreads / kPieces;

    unsigned thread = thread_index();
    int row = static_cast<int>(thread / kPieces);
    int byte = static_cast<int>(thread % kPieces) * kCopyBytes;

    MASKWISE_DEVICE Place() {}  // NOLINT(modernize-use-equals-default): it runs on the GPU.

    template <class Use>
    MASKWISE_DEVICE void for_each_row(const Use& use) const {
      if (kRowsAtOnce > kTileRows && row >= kTileRows) return;
      MASKWISE_UNROLLED
      for (int more = 0; more < kTileRows; more += kRowsAtOnce) use(more);
    }
  };

  template <class Own>
  MASKWISE_DEVICE void start_row(const Own& own, int row, const Tensor& tensor,
                                 const std::byte* from, bool is_inside) const {
    const int columns_left = static_cast<int>(tensor.shape[3]) - (own.byte / kSize);
    MASKWISE_UNROLLED
    for (int byte = 0; byte < kRowBytes; byte += kPanel) {
      start_copy(beyond(layout.copied, row, byte / kSize), from + byte,
                 is_inside && byte / kSize < columns_left);
    }
  }
};

}  // namespace maskwise::detail::gpu
