// The host's twin of each instruction in src/base/gpu/instructions.h, written from the PTX manual's
// description of which lane holds which element.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/dtype.h"
#include "emulator/layouts.h"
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

inline std::int64_t afresh(std::int64_t value) { return value; }
inline int thread_index_afresh() { return thread_index(); }

inline int count_bits(std::uint32_t word) { return std::popcount(word); }
inline int lowest_bit(std::uint32_t word) { return word == 0 ? -1 : std::countr_zero(word); }
inline int highest_bit(std::uint32_t word) { return 31 - std::countl_zero(word); }

inline float quick_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class T>
T times(T a, T b) {
  return a * b;
}

template <class Element>
std::uint32_t word_of(const float* values) {
  if constexpr (std::is_same_v<Element, float>) {
    return std::bit_cast<std::uint32_t>(values[0]);
  } else {
    return Element(values[0]).bits | (std::uint32_t{Element(values[1]).bits} << 16U);
  }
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
  const auto element = [&](int index) -> std::uint32_t {
    const auto [row, column] = emulator::loaded_cell(thread_index() % 32, index, kTransposed);
    return rows[row][column];
  };
  for (int matrix = 0; matrix < 4; ++matrix)
    to[matrix] = element(2 * matrix) | (element((2 * matrix) + 1) << 16U);
}

template <class Element>
[[gnu::noinline]] void multiply_add(float* upper, float* lower, const std::uint32_t (&a)[4],
                                    std::uint32_t b0, std::uint32_t b1) {
  constexpr int kInWord = 4 / sizeof(Element);
  const auto element = [](std::uint32_t word, int index) {
    if constexpr (std::is_same_v<Element, float>) {
      const auto value = std::bit_cast<float>(word);
      return std::isfinite(value) ? std::bit_cast<float>((word + 0x1000U) & ~0x1fffU) : value;
    } else {
      return static_cast<float>(
          std::bit_cast<Element>(static_cast<std::uint16_t>(word >> (16 * (index % 2)))));
    }
  };
  const int lane = thread_index() % 32;
  auto& [left, right] = emulator::operands[emulator::meeting_parity()];
  for (int index = 0; index < 4 * kInWord; ++index) {
    const auto [row, k] = emulator::cell_of_a(lane, index, kInWord);
    left[row][k] = element(a[index / kInWord], index);
  }
  for (int index = 0; index < 2 * kInWord; ++index) {
    const auto [k, column] = emulator::cell_of_b(lane, index, kInWord);
    right[column][k] = element(index < kInWord ? b0 : b1, index);
  }
  emulator::meet_warp();
  for (int index = 0; index < 4; ++index) {
    const auto [row, column] = emulator::cell_of_c(lane, index);
    float sums[4] = {};
    for (int k = 0; k < 8 * kInWord; k += 4) {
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
