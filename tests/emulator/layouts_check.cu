// A program for the host, which counts the entries of the emulator's layouts that differ from
// CuTe's.
#include <cstdio>
#include <cute/tensor.hpp>

#include "emulator/layouts.h"

namespace {

using maskwise::emulator::Cell;

int compared = 0;
int different = 0;

/// `theirs(lane, index)` is the place of an element in a matrix, and `ours` gives the same place.
template <class Theirs, class Ours>
void compare(int elements, const Theirs& theirs, const Ours& ours) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int index = 0; index < elements; ++index) {
      ++compared;
      if (theirs(lane, index) != ours(lane, index)) ++different;
    }
  }
}

/// CuTe numbers A and C down their columns, and B along its rows.
template <class Operation>
void compare_product(int in_word) {
  using namespace maskwise::emulator;
  using Traits = cute::MMA_Traits<Operation>;
  const auto down = [](Cell cell) { return cell.row + (16 * cell.column); };
  const auto along = [](Cell cell) { return cell.column + (8 * cell.row); };
  compare(4 * in_word, typename Traits::ALayout{},
          [&](int lane, int index) { return down(cell_of_a(lane, index, in_word)); });
  compare(2 * in_word, typename Traits::BLayout{},
          [&](int lane, int index) { return along(cell_of_b(lane, index, in_word)); });
  compare(4, typename Traits::CLayout{},
          [&](int lane, int index) { return down(cell_of_c(lane, index)); });
}

/// CuTe numbers the bits of the rows that the lanes name.
template <class Operation>
void compare_load(bool is_transposed) {
  const typename cute::Copy_Traits<Operation>::DstLayout bits;
  compare(
      8, [&](int lane, int index) { return bits(lane, 16 * index); },
      [&](int lane, int index) {
        const Cell cell = maskwise::emulator::loaded_cell(lane, index, is_transposed);
        return (128 * cell.row) + (16 * cell.column);
      });
}

}  // namespace

int main() {
  compare_product<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_product<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  compare_product<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  compare_load<cute::SM75_U32x4_LDSM_N>(false);
  compare_load<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d of %d differ\n", different, compared);
}
