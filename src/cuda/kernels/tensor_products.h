// A warp's products on the tensor cores, of shared tiles and of its own weights.
#pragma once

#include "cuda/kernels/shared_tile.h"

namespace maskwise::detail::gpu {

inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

/// Calls `use(upper, lower, a, b0, b1)` with the operands of each `multiply_add` of a product of
/// kSteps steps. `load_left(a, step, row)` gives 16 rows, and `load_right(b, step, column)` 16
/// columns.
template <int kSteps, int kRows, int kColumns, class LoadLeft, class LoadRight, class Use>
MASKWISE_DEVICE void for_each_step(Fragment<float, kRows, kColumns>& sums,
                                   const LoadLeft& load_left, const LoadRight& load_right,
                                   const Use& use) {
  MASKWISE_UNROLLED
  for (int step = 0; step < kSteps; ++step) {
    Word a[kRows / 16][4];
    MASKWISE_UNROLLED
    for (int m = 0; m < kRows / 16; ++m) load_left(a[m], step, 16 * m);
    MASKWISE_UNROLLED
    for (int n = 0; n < kColumns / 16; ++n) {
      Word b[4];
      load_right(b, step, 16 * n);
      MASKWISE_UNROLLED
      for (int part = 0; part < kRows / 8; ++part) {
        const int m = part / 2;
        const int side = part % 2 * 2;
        use(sums.at[2 * m] + (4 * n) + side, sums.at[(2 * m) + 1] + (4 * n) + side, a[m], b[side],
            b[side + 1]);
      }
    }
  }
}

template <class Element>
struct MultiplyAdd {
  MASKWISE_DEVICE void operator()(float* upper, float* lower, const Word (&a)[4], Word b0,
                                  Word b1) const {
    multiply_add<Element>(upper, lower, a, b0, b1);
  }
};

/// For a product in which a kLeftOut of the weights may meet an infinity or a NaN of the other
/// operand. Those count as 0, and a second product finds the sums in which another weight met one,
/// to make them NaN.
template <class Element, bool kWeightsAreLeft>
struct GuardedMultiplyAdd {
  static constexpr int kBits = 8 * sizeof(Element);
  static constexpr Word kOnes = ~Word{0} >> (32 - kBits);
  static constexpr Word kTop = Word{1} << (kBits - 1);

  MASKWISE_DEVICE void operator()(float* upper, float* lower, const Word (&a)[4], Word b0,
                                  Word b1) const {
    sync_warp();  // Loading ahead for this rare path would cost the whole kernel registers.
    const auto add = [&](float* first, float* second, const auto& changed) {
      const Word left[4] = {changed(a[0], kWeightsAreLeft), changed(a[1], kWeightsAreLeft),
                            changed(a[2], kWeightsAreLeft), changed(a[3], kWeightsAreLeft)};
      multiply_add<Element>(first, second, left, changed(b0, !kWeightsAreLeft),
                            changed(b1, !kWeightsAreLeft));
    };
    add(upper, lower, [](Word word, bool is_weight) {
      return is_weight ? word : word & ~((nonfinite_tops<Element>(word) >> (kBits - 1)) * kOnes);
    });
    float met[4] = {};
    // The bit below an element's top one makes it 2, in every type.
    add(met, met + 2, [](Word word, bool is_weight) {
      return (is_weight ? present_tops(word) : nonfinite_tops<Element>(word)) >> 1U;
    });
    MASKWISE_UNROLLED
    for (int part = 0; part < 4; ++part) {
      float* results = part < 2 ? upper : lower;
      if (met[part] > 0) results[part % 2] = kNaN;
    }
  }

  /// The top bit of each element that is not kLeftOut.
  static MASKWISE_DEVICE Word present_tops(Word word) {
    constexpr Word kTops = kTop | 0x80000000U;
    return (((word & ~kTops) + ~kTops) | ~word) & kTops;
  }
};

template <class Element, int kSteps, bool kWeightsAreLeft, class Sums, class LoadLeft,
          class LoadRight>
MASKWISE_DEVICE void add_steps(Sums& sums, const LoadLeft& left, const LoadRight& right,
                               bool is_guarded) {
  if (is_guarded) {
    for_each_step<kSteps>(sums, left, right, GuardedMultiplyAdd<Element, kWeightsAreLeft>{});
  } else {
    for_each_step<kSteps>(sums, left, right, MultiplyAdd<Element>{});
  }
}

/// products += left right^T, over all their columns, for the rows of `left` from `first_row`.
template <class Element, int kRows, int kColumns, int kLeftRows, int kWidth>
MASKWISE_DEVICE void add_dots(Fragment<float, kRows, kColumns>& products,
                              SharedTile<Element, kLeftRows, kWidth> left, int first_row,
                              SharedTile<Element, kColumns, kWidth> right) {
  for_each_step<kWidth / kStep<Element>>(
      products,
      [&](Word(&a)[4], int step, int row) {
        left.template load_rows<Corners::kDownFirst>(a, first_row + row, step * kStep<Element>);
      },
      [&](Word(&b)[4], int step, int row) {
        right.template load_rows<Corners::kAcrossFirst>(b, row, step * kStep<Element>);
      },
      MultiplyAdd<Element>{});
}

/// A Fragment of weights, rounded to the elements that a product takes.
template <class Element, int kRows, int kDepth>
class Weights {
 public:
  using Values = Fragment<float, kRows, kDepth>;

  MASKWISE_DEVICE explicit Weights(const Values& values) {
    Words::for_each([&](int row, int word) {
      words_.at[row][word] = word_of<Element>(values.at[row] + (word * kInWord));
    });
  }

  /// sums += these times `right`, for its columns from `first_column`.
  template <class Sums, int kWidth>
  MASKWISE_DEVICE void add_product(Sums& sums, SharedTile<Element, kDepth, kWidth> right,
                                   int first_column, bool is_guarded) const {
    add_steps<Element, kDepth / kStep<Element>, true>(
        sums,
        [&](Word(&a)[4], int step, int row) {
          MASKWISE_UNROLLED
          for (int corner = 0; corner < 4; ++corner)
            a[corner] = words_.at[(row / 8) + (corner % 2)][(2 * step) + (corner / 2)];
        },
        [&](Word(&b)[4], int step, int column) {
          right.template load_columns<Corners::kDownFirst>(b, step * kStep<Element>,
                                                           first_column + column);
        },
        is_guarded);
  }

  /// Where `store` puts the lane's first word, if the warp's rows begin at `first_row`.
  static MASKWISE_DEVICE int first_place(int first_row) {
    return held(Panels<kDepth * sizeof(Element)>::at(first_row + Values::first_row(),
                                                     Values::first_column() * sizeof(Element)));
  }

  template <int kTileRows>
  MASKWISE_DEVICE void store(SharedTile<Element, kTileRows, kDepth> to, int first_place) const {
    Words::for_each([&](int row, int word) {
      *shared_at<Word>(to.beyond(first_place, Values::row_offset(row),
                                 Values::column_offset(word * kInWord))) = words_.at[row][word];
    });
  }

 private:
  static constexpr int kInWord = sizeof(Word) / sizeof(Element);
  using Words = Fragment<Word, kRows, kDepth / kInWord>;

  Words words_{};
};

/// sums += left^T weights, for the columns of `left` from `first_row`, and those of `weights` from
/// `first_column`.
template <class Sums, class Element, int kDepth, int kLeftWidth, int kRightWidth>
MASKWISE_DEVICE void add_transposed_product(Sums& sums,
                                            SharedTile<Element, kDepth, kLeftWidth> left,
                                            int first_row,
                                            SharedTile<Element, kDepth, kRightWidth> weights,
                                            int first_column, bool is_guarded) {
  add_steps<Element, kDepth / kStep<Element>, false>(
      sums,
      [&](Word(&a)[4], int step, int row) {
        left.template load_columns<Corners::kAcrossFirst>(a, step * kStep<Element>,
                                                          first_row + row);
      },
      [&](Word(&b)[4], int step, int column) {
        weights.template load_columns<Corners::kDownFirst>(b, step * kStep<Element>,
                                                           first_column + column);
      },
      is_guarded);
}

}  // namespace maskwise::detail::gpu
