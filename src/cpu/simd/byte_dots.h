// AVX-512 VNNI, AVX-VNNI and NEON's dot products, in the form of simd.h's `Bytes`.
#pragma once

#include "cpu/simd/simd.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

struct ByteDots {
  static constexpr int kRows = kAccumulators / 2;
  static constexpr bool kIsUnsigned = kSet != InstructionSet::kNeon;

  static MASKWISE_INLINE Words add_products(Words sums, Words a, Words b) {
#ifdef MASKWISE_FOR_AVX512
    return _mm512_dpbusd_epi32(sums.raw, a.raw, b.raw);
#elif defined(MASKWISE_FOR_AVX2)
    return _mm256_dpbusd_avx_epi32(sums.raw, a.raw, b.raw);
#else
    return vreinterpretq_u32_s32(vdotq_s32(
        vreinterpretq_s32_u32(sums.raw), vreinterpretq_s8_u32(a.raw), vreinterpretq_s8_u32(b.raw)));
#endif
  }
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
