// The host's twin of each instruction in src/base/gpu/instructions.h, written from the PTX manual's
// description of which lane holds which element.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/dtype.h"
#include "emulator/machine.h"

#define MASKWISE_DEVICE inline
#define MASKWISE_UNROLLED
#define MASKWISE_UNROLLED_BY(count)

namespace maskwise::emulator {

/// What all lanes of the warp brought.
template <class T>
class Gathered {
 public:
  explicit Gathered(const T& own)
      : all_((std::memcpy(&own_parcel(), &own, sizeof own), meet_warp())) {
    static_assert(sizeof(T) <= sizeof(Parcel));
  }

  const T& operator[](int lane) const { return *reinterpret_cast<const T*>(all_ + lane); }

 private:
  const Parcel* all_;
};

/// An element's place in a matrix.
struct Cell {
  int row;
  int column;

  bool operator==(const Cell&) const = default;
};

// Where element `index` of a lane's fragment lies, for mma.m16n8k16.
constexpr Cell cell_of_a(int lane, int index) {
  return {(lane / 4) + (8 * (index / 2 % 2)), (lane % 4 * 2) + (index % 2) + (8 * (index / 4))};
}
constexpr Cell cell_of_b(int lane, int index) {
  return {(lane % 4 * 2) + (index % 2) + (8 * (index / 2)), lane / 4};
}
constexpr Cell cell_of_c(int lane, int index) {
  return {(lane / 4) + (8 * (index / 2)), (lane % 4 * 2) + (index % 2)};
}

/// The operands of a warp's product. Like parcels, they come in two sets that take turns.
struct Operands {
  float a[16][16];
  float b[8][16];  // Transposed.
};
inline constinit thread_local Operands operands[2]{};

}  // namespace maskwise::emulator

namespace maskwise::detail::gpu {

inline int thread_index() { return emulator::running.thread; }
inline unsigned block_index() { return emulator::running.block; }
inline std::byte* shared_memory() { return emulator::running.shared.data(); }

inline bool sync_block_any(bool condition,
                           std::source_location site = std::source_location::current()) {
  return emulator::meet_block(condition, site);
}
inline void sync_block(std::source_location site = std::source_location::current()) {
  emulator::meet_block(false, site);
}
inline void sync_warp() { emulator::meet_warp(); }

inline std::uint32_t ballot(bool condition) {
  const emulator::Gathered all(condition);
  std::uint32_t word = 0;
  for (int lane = 0; lane < 32; ++lane) word |= (all[lane] ? 1U : 0U) << lane;
  return word;
}
template <class T>
T shuffle(T value, int lane) {
  return emulator::Gathered(value)[lane % 32];
}
template <class T>
T shuffle_across(T value, int distance) {
  return shuffle(value, thread_index() ^ distance);
}

template <class T>
void atomic_add(T* address, T value) {
  *address += value;
}
inline void atomic_add_two(float* address, float first, float second) {
  if (reinterpret_cast<std::uintptr_t>(address) % 8 != 0)
    emulator::crash("an atomic pair is unaligned");
  address[0] += first;
  address[1] += second;
}

inline std::int64_t afresh(std::int64_t value) { return value; }
inline int thread_index_afresh() { return thread_index(); }

inline int count_bits(std::uint32_t word) { return std::popcount(word); }
inline int lowest_bit(std::uint32_t word) { return word == 0 ? -1 : std::countr_zero(word); }
inline int highest_bit(std::uint32_t word) { return 31 - std::countl_zero(word); }

inline float quick_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class Half>
std::uint32_t pack(float first, float second) {
  return Half(first).bits | (std::uint32_t{Half(second).bits} << 16U);
}

using emulator::start_copy;
inline void wait_for_copies(std::source_location site = std::source_location::current()) {
  emulator::land_copies(site);
}

template <bool kTransposed>
void load_matrices(std::uint32_t (&to)[4], int offset) {
  using MatrixRow = std::array<std::uint16_t, 8>;
  const emulator::Gathered rows(
      *reinterpret_cast<const MatrixRow*>(emulator::shared_piece(offset, sizeof(MatrixRow))));
  const int row = thread_index() % 32 / 4;
  const int column = thread_index() % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int at) -> std::uint32_t {
      return kTransposed ? rows[(8 * matrix) + at][row] : rows[(8 * matrix) + row][at];
    };
    to[matrix] = element(column) | (element(column + 1) << 16U);
  }
}

template <class Half>
[[gnu::noinline]] void multiply_add(float* upper, float* lower, const std::uint32_t (&a)[4],
                                    std::uint32_t b0, std::uint32_t b1) {
  const auto half = [](std::uint32_t word, int index) {
    return static_cast<float>(
        std::bit_cast<Half>(static_cast<std::uint16_t>(word >> (16 * (index % 2)))));
  };
  const int lane = thread_index() % 32;
  auto& [left, right] = emulator::operands[emulator::meeting_parity()];
  for (int index = 0; index < 8; ++index) {
    const auto [row, k] = emulator::cell_of_a(lane, index);
    left[row][k] = half(a[index / 2], index);
  }
  for (int index = 0; index < 4; ++index) {
    const auto [k, column] = emulator::cell_of_b(lane, index);
    right[column][k] = half(index < 2 ? b0 : b1, index);
  }
  emulator::meet_warp();
  for (int index = 0; index < 4; ++index) {
    const auto [row, column] = emulator::cell_of_c(lane, index);
    float sums[4] = {};
    for (int k = 0; k < 16; k += 4) {
      for (int part = 0; part < 4; ++part)
        sums[part] += left[row][k + part] * right[column][k + part];
    }
    float* results = index < 2 ? upper : lower;  // GCC 12's UBSan miscompiles `(a ? b : c)[i]`.
    results[index % 2] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

template <class Kernel>
void start_kernel(const Grid& grid, const typename Kernel::Arguments& arguments) {
  emulator::launch(grid, [arguments] { Kernel::run(arguments); });
}

}  // namespace maskwise::detail::gpu
