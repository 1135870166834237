// Picks the vector types of the instruction set that this file is being compiled for.
//
// Each header defines, in its own namespace:
//   kSet        its InstructionSet
//   Words       a register of 32-bit integers, with ^ * << >>
//   Bytes       add_products adds to each word the products of its four bytes, from -127 to 127,
//               with those of another; kRows by two words of sums fit the registers
//   Vec<T>      a register of floats or doubles, with + - * /, and
//     Condition, load_words   a lane's condition, and a load of one word for each lane
//     load, store        from and to T and, for float, the 16-bit types; any alignment
//     store_where        stores the lanes whose condition holds
//   fma, max, min        max and min return their second argument if either is NaN
//   greater, disjoint, at_least, differs, select, bits_of
//   to_floats            of signed words
//   exponent_from_low_bits, reduce, store_sums, transpose, nonzero_bytes, list_bits, prefetch
//   fraction, scale_by_power      only where they are single instructions
//   kAccumulators, kTileVectors   the registers that a product may keep its sums in, and how many
//                                 of them lie side by side
//   kPieceDepth                   the features that a product sums before it adds them to the rest
#pragma once

#include <maskwise/runtime.h>

#if defined(_MSC_VER) && !defined(__clang__)
#define MASKWISE_INLINE __forceinline
#define MASKWISE_INLINE_LAMBDA [[msvc::forceinline]]
#define MASKWISE_NOINLINE __declspec(noinline)
#define MASKWISE_UNROLL
#define MASKWISE_UNROLL_TWICE
#else
#define MASKWISE_INLINE inline __attribute__((always_inline))
#define MASKWISE_INLINE_LAMBDA __attribute__((always_inline))
#define MASKWISE_NOINLINE __attribute__((noinline))
#define MASKWISE_UNROLL _Pragma("GCC unroll 32")
#define MASKWISE_UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

#ifdef MASKWISE_FOR_AVX512
#include "cpu/simd/avx512.h"
#define MASKWISE_ISA avx512
#elif defined(MASKWISE_FOR_AVX2)
#include "cpu/simd/avx2.h"
#define MASKWISE_ISA avx2
#elif defined(MASKWISE_FOR_NEON)
#include "cpu/simd/neon.h"
#define MASKWISE_ISA neon
#else
#include "cpu/simd/scalar.h"
#define MASKWISE_ISA scalar
#endif
