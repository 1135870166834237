// Rounds a matrix of weights to 8 bits, as if its rows were tokens.
#include "cpu/int8.h"

#include <bit>
#include <cstring>

#include "base/parallel.h"
#include "base/platform.h"
#include "cpu/kernels.h"

namespace maskwise::detail::cpu {
namespace {

constexpr Index kStrip = kLineWords;

void fill_strip(Int8Matrix& to, const Tensor& matrix, Index first, const EncoderKernels& kernels) {
  const Index rows = std::clamp<Index>(to.outputs - first, 0, kStrip);
  std::array<Index, kStrip> places{};
  for (Index row = 0; row < rows; ++row) places[row] = (first + row) * matrix.strides[2];
  Scratch scratch;
  const TokenLanes lanes{scratch.take<float>(TokenLanes::size(kStrip, to.inputs)), rows, to.inputs};
  const Int8Tokens rounded{scratch.take<std::uint32_t>(kStrip * to.words), &to.scales[first],
                           to.words};
  kernels.read({matrix.row(0, 0, 0), places.data()}, lanes, {0, rows});
  kernels.quantize(lanes, rounded, false, 0);
  const Index within = first % Int8Matrix::kGroupRows;
  for (Index row = 0; row < kStrip; ++row) {
    std::uint32_t* line = to.group(first - within) + ((within + row) * kLineWords);
    std::int32_t sum = 0;
    for (Index word = 0; word < to.words; ++word) {
      const std::uint32_t four = row < rows ? rounded.at(row)[word * kStrip] : 0;
      line[((word & -kLineWords) * Int8Matrix::kGroupRows) + (word % kLineWords)] = four;
      for (const std::int8_t byte : std::bit_cast<std::array<std::int8_t, 4>>(four)) sum += byte;
    }
    to.offsets[first + row] = 0U - (128U * static_cast<std::uint32_t>(sum));
    to.scales[first + row] /= kMixedFeatures;  // The Hadamard matrix times its transpose.
  }
}

}  // namespace

Int8Matrix::Int8Matrix(const Tensor& matrix, const Runtime& runtime)
    : outputs(matrix.shape[2]),
      inputs(matrix.shape[3]),
      words(words_for(inputs)),
      data(round_up(outputs, kGroupRows) * words * 4),
      scales(round_up(outputs, kGroupRows)),
      offsets(scales.size()),
      samples(sample(matrix)) {
  const EncoderKernels& kernels = kernels_for(runtime.instruction_set).encoder;
  parallel_for(sized_for(runtime, static_cast<double>(data.size())), std::ssize(scales) / kStrip,
               [&](Index strip) {
                 const FlushDenormals flush;
                 fill_strip(*this, matrix, strip * kStrip, kernels);
               });
}

std::array<std::uint32_t, Int8Matrix::kSamples> Int8Matrix::sample(const Tensor& matrix) {
  std::array<std::uint32_t, kSamples> bits{};
  for (Index index = 0; index < kSamples; ++index) {
    const Row row = matrix.row(0, 0, index * matrix.shape[2] / kSamples);
    const Index column = index * 5 % kSamples * row.size / kSamples;
    std::memcpy(&bits[index], row.data + (column * row.stride), size_of(row.dtype));
  }
  return bits;
}

}  // namespace maskwise::detail::cpu
