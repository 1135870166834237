// Which lane of a warp holds which element of a matrix, as the PTX manual describes it. A test
// compares these with CuTe's.
#pragma once

namespace maskwise::emulator {

/// An element's place in a matrix.
struct Cell {
  int row;
  int column;
};

// Where element `index` of a lane's fragment lies: for mma.m16n8k16 if a word holds 2 elements, and
// for mma.m16n8k8 if it holds 1.
constexpr Cell cell_of_a(int lane, int index, int in_word) {
  const int word = index / in_word;
  return {(lane / 4) + (8 * (word % 2)),
          (((lane % 4) + (4 * (word / 2))) * in_word) + (index % in_word)};
}
constexpr Cell cell_of_b(int lane, int index, int in_word) {
  return {(((lane % 4) + (4 * (index / in_word))) * in_word) + (index % in_word), lane / 4};
}
constexpr Cell cell_of_c(int lane, int index) {
  return {(lane / 4) + (8 * (index / 2)), (lane % 4 * 2) + (index % 2)};
}

/// What ldmatrix.x4 gives a lane as its 16-bit element `index`. The row is the lane that named it.
constexpr Cell loaded_cell(int lane, int index, bool is_transposed) {
  const int first = 8 * (index / 2);
  const int along = (lane % 4 * 2) + (index % 2);
  return is_transposed ? Cell{first + along, lane / 4} : Cell{first + (lane / 4), along};
}

}  // namespace maskwise::emulator
