// Asks the operating system and the CPU.
#include "base/platform.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <thread>

#ifdef _WIN32
#include <process.h>
#else
#include <sched.h>
#include <unistd.h>
#endif

#ifdef _M_X64
#include <intrin.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace maskwise::detail {

int process_id() {
#ifdef _WIN32
  return _getpid();
#else
  return getpid();
#endif
}

int usable_cpus() {
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

#if defined(__x86_64__) || defined(_M_X64)

namespace {

using Registers = std::array<std::uint32_t, 4>;  // eax, ebx, ecx, edx

#ifdef _M_X64
Registers cpuid(int leaf) {
  Registers registers{};
  __cpuidex(reinterpret_cast<int*>(registers.data()), leaf, 0);
  return registers;
}

std::uint32_t saved_state() { return static_cast<std::uint32_t>(_xgetbv(0)); }
#else
Registers cpuid(int leaf) {
  Registers registers{};
  __cpuid_count(leaf, 0, registers[0], registers[1], registers[2], registers[3]);
  return registers;
}

std::uint32_t saved_state() {
  std::uint32_t low = 0;
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}
#endif

InstructionSet best_set() {
  constexpr std::uint32_t kFmaXsaveAvxF16c = (1U << 12U) | (1U << 27U) | (1U << 28U) | (1U << 29U);
  constexpr std::uint32_t kBmiAvx2Bmi2 = (1U << 3U) | (1U << 5U) | (1U << 8U);
  constexpr std::uint32_t kAvx512FDqBwVl = (1U << 16U) | (1U << 17U) | (1U << 30U) | (1U << 31U);
  constexpr std::uint32_t kYmmState = 0x06;
  constexpr std::uint32_t kZmmState = 0xe6;
  const auto has = [](std::uint32_t bits, std::uint32_t all) { return (bits & all) == all; };

  if (cpuid(0)[0] < 7 || !has(cpuid(1)[2], kFmaXsaveAvxF16c)) return InstructionSet::kScalar;
  const std::uint32_t features = cpuid(7)[1];
  const std::uint32_t state = saved_state();
  if (!has(features, kBmiAvx2Bmi2) || !has(state, kYmmState)) return InstructionSet::kScalar;
  if (!has(features, kAvx512FDqBwVl) || !has(state, kZmmState)) return InstructionSet::kAvx2;
  return InstructionSet::kAvx512;
}

}  // namespace

bool cpu_supports(InstructionSet set) {
  static const InstructionSet kBest = best_set();
  return set <= kBest;
}

FlushDenormals::FlushDenormals() : saved_(_mm_getcsr()) {
  constexpr unsigned kResultsAndOperands = 0x8040;
  _mm_setcsr(saved_ | kResultsAndOperands);
}

FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_); }

#else

bool cpu_supports(InstructionSet set) { return set == InstructionSet::kScalar; }

FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;

#endif

}  // namespace maskwise::detail
