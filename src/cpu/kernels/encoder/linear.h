// The encoder's linear layers: a few rows of weights, read in place, times panels of tokens.
#pragma once

#include "cpu/kernels/common/product.h"
#include "cpu/kernels/encoder/linear_results.h"
#include "cpu/kernels/encoder/quantize.h"
#include "cpu/kernels/encoder/spare_tokens.h"
#include "cpu/kernels/encoder/token_steps.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

class LinearKernel {
  using V = Vec<float>;

 public:
  static constexpr int kOutputs = kAccumulators / kTileVectors;
  static_assert(kCopiedOutputs % kOutputs == 0);

  static void run(LinearParts& parts) {
    Scratch scratch;
    const Matrix<float> converted = take_rows<float>(scratch, kOutputs, kLinearDepth);
    LinearPart part = parts.next();
    if (part.projection == nullptr) return;
    const SpareTokens spare(scratch, part.projection->input);
    while (part.projection != nullptr) {
      const LinearPart next = parts.next();
      LinearKernel(part, converted).compute(spare, next.projection != nullptr ? next : part);
      part = next;
    }
  }

 private:
  static constexpr Index kStep = kLineElements<float>;

  /// The weights that come next. Each is needed once and lies in main memory, and the hardware's
  /// prefetcher loses rows this short. So each step of a product asks for one piece of every row.
  struct Coming {
    const std::byte* first;
    Index row_stride;
    Index step;
  };

  static Row first_row(const LinearPart& part) {
    return part.projection->weights->matrix.row(0, 0, part.outputs.begin).part(part.inputs);
  }

  LinearKernel(const LinearPart& part, Matrix<float> converted)
      : part_(part),
        projection_(*part.projection),
        weights_{reinterpret_cast<UnalignedFloat*>(converted.data), converted.stride} {
    const Weights& weights = *projection_.weights;
    const Row row = first_row(part);
    const Index count = part.outputs.size();
    const Index stride = weights.matrix.strides[2];
    if (row.dtype == DType::kFloat32 && row.stride == sizeof(float) && count == kOutputs) {
      weights_ = {reinterpret_cast<UnalignedFloat*>(row.data), stride / Index{sizeof(float)}};
    } else {
      for (Index index = 0; index < count; ++index) {
        load_weights({row.data + (index * stride), row.dtype, row.size, row.stride},
                     converted[index]);
      }
      for (Index rest = count; rest < kOutputs; ++rest) clear(converted[rest], row.size);
    }
    if (weights.bias.data != nullptr && part.inputs.begin == 0) {
      load_weights(weights.bias.part(part.outputs), bias_);
    }
  }

  void compute(const SpareTokens& spare, const LinearPart& next) const {
    const Range in_lanes = overlap(part_.tokens, {0, spare.tokens().begin});
    const Index steps = part_.inputs.size() / kStep;
    Coming coming = start_fetching(next, steps * divide_up(in_lanes.size(), kPanelTokens));
    for (Index token = part_.tokens.begin; token < part_.tokens.end; token += kPanelTokens) {
      const Matrix<float> input = panel_at(projection_.input, token).from(part_.inputs.begin);
      const Matrix<float> output = panel_at(projection_.output, token).from(part_.outputs.begin);
      const Index size = part_.outputs.size() * output.stride;
      for (Index index = 0; index < size; index += kStep) prefetch(output.data + index);
      prefetch_copy(part_, token);
      if (token < in_lanes.end) {
        with_vectors_for(in_lanes.end - token,
                         [&]<int kVectors>() { multiply<kVectors>(input, output, coming); });
        coming.first += steps * coming.step;
      }
      if (!overlap(spare.tokens(), {token, token + kPanelTokens}).empty()) {
        multiply(spare, output.from(0, spare.tokens().begin - token));
      }
      activate(part_, output);
    }
    copy_finished_group(part_);
  }

  static Coming start_fetching(const LinearPart& next, Index steps) {
    const Weights& weights = *next.projection->weights;
    if (weights.bias.data != nullptr) {
      prefetch(weights.bias.data + ((next.outputs.end - 1) * weights.bias.stride));
    }
    const Row row = first_row(next);
    // Rows past the end of a matrix are not asked for.
    return {row.data, next.outputs.size() == kOutputs ? weights.matrix.strides[2] : 0,
            steps > 0 ? row.size * row.stride / steps : 0};
  }

  template <int kVectors>
  MASKWISE_NOINLINE void multiply(Matrix<float> input, Matrix<float> output, Coming coming) const {
    const Index depth = part_.inputs.size();
    const Matrix<UnalignedFloat> weights = weights_;
    V sums[kOutputs][kVectors];
    clear_registers(sums);
    Index done = 0;
    for (; done + kStep <= depth; done += kStep, coming.first += coming.step) {
      MASKWISE_UNROLL
      for (int row = 0; row < kOutputs; ++row) prefetch(coming.first + (row * coming.row_stride));
      add_terms<Left::kAsIs>(sums, weights.from(0, done), input.from(done), kStep);
    }
    add_terms<Left::kAsIs>(sums, weights.from(0, done), input.from(done), depth - done);
    store(sums, output);
  }

  void multiply(const SpareTokens& spare, Matrix<float> output) const {
    alignas(64) float lanes[kOutputs][kVectorTokens] = {};
    spare.multiply(weights_, part_.inputs, lanes);
    V sums[kOutputs][1];
    MASKWISE_UNROLL
    for (int row = 0; row < kOutputs; ++row) sums[row][0] = V::load(lanes[row]);
    store(sums, output);
  }

  template <int kVectors>
  MASKWISE_INLINE void store(const V (&sums)[kOutputs][kVectors], Matrix<float> output) const {
    const Index count = part_.outputs.size();
    const bool adds = projection_.adds || part_.inputs.begin > 0;
    MASKWISE_UNROLL
    for (int row = 0; row < kOutputs; ++row) {
      if (row >= count) break;
      MASKWISE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        float* result = output[row] + (vector * kVectorTokens);
        const V sum = sums[row][vector] + V(bias_[row]);
        (adds ? sum + V::load(result) : sum).store(result);
      }
    }
  }

  const LinearPart& part_;
  const Projection& projection_;
  Matrix<UnalignedFloat> weights_;
  float bias_[padded(kOutputs)] = {};
};

/// CPUs with AVX-512 have an L2 cache of 1 MiB or more, and the others may have a quarter of that.
inline constexpr EncoderKernels kEncoderKernels = {
    .panel_tokens = kPanelTokens,
    .tile_outputs = LinearKernel::kOutputs,
    .depth = kLinearDepth,
    .block_bytes = Index{kVectorTokens == 16 ? 512 : 192} << 10,
    .read = read_lanes,
    .write = write_lanes,
    .normalize = normalize_lanes,
    .multiply = multiply_lanes,
    .turn = turn_lanes,
    .quantize = quantize_lanes,
    .project = LinearKernel::run};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
