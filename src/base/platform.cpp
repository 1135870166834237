// Asks the operating system and the CPU.
#include "base/platform.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <thread>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <process.h>
#include <windows.h>
#else
#include <sched.h>
#include <unistd.h>
#endif
#ifdef __MINGW32__
#include <cxxabi.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

#if defined(_M_X64) && defined(_MSC_VER)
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

std::string environment(const char* name) {
#ifdef _WIN32
  // Each C library there has its own copy of the variables, and Python's may not be ours.
  std::string value(GetEnvironmentVariableA(name, nullptr, 0), '\0');
  value.resize(GetEnvironmentVariableA(name, value.data(), static_cast<DWORD>(value.size())));
  return value;
#else
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
#endif
}

#ifdef __MINGW32__
void at_thread_exit(void (*release)(void*), void* object) {
  abi::__cxa_thread_atexit(release, object, nullptr);
}
#endif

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

#ifdef _MSC_VER
Registers cpuid(int leaf, int part = 0) {
  Registers registers{};
  __cpuidex(reinterpret_cast<int*>(registers.data()), leaf, part);
  return registers;
}

std::uint32_t saved_state() { return static_cast<std::uint32_t>(_xgetbv(0)); }
#else
Registers cpuid(int leaf, int part = 0) {
  Registers registers{};
  __cpuid_count(leaf, part, registers[0], registers[1], registers[2], registers[3]);
  return registers;
}

std::uint32_t saved_state() {
  std::uint32_t low = 0;
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}
#endif

bool has(std::uint32_t bits, std::uint32_t all) { return (bits & all) == all; }

InstructionSet widest_vectors() {
  constexpr std::uint32_t kFmaXsaveAvxF16c = (1U << 12U) | (1U << 27U) | (1U << 28U) | (1U << 29U);
  constexpr std::uint32_t kBmiAvx2Bmi2 = (1U << 3U) | (1U << 5U) | (1U << 8U);
  constexpr std::uint32_t kAvx512FDqBwVl = (1U << 16U) | (1U << 17U) | (1U << 30U) | (1U << 31U);
  constexpr std::uint32_t kYmmState = 0x06;
  constexpr std::uint32_t kZmmState = 0xe6;

  if (cpuid(0)[0] < 7 || !has(cpuid(1)[2], kFmaXsaveAvxF16c)) return InstructionSet::kScalar;
  const std::uint32_t features = cpuid(7)[1];
  const std::uint32_t state = saved_state();
  if (!has(features, kBmiAvx2Bmi2) || !has(state, kYmmState)) return InstructionSet::kScalar;
  if (!has(features, kAvx512FDqBwVl) || !has(state, kZmmState)) return InstructionSet::kAvx2;
  return InstructionSet::kAvx512;
}

bool has_bfloat16_dots() {
  return widest_vectors() == InstructionSet::kAvx512 && cpuid(7)[0] >= 1 &&
         has(cpuid(7, 1)[0], 1U << 5U);
}

bool may_use_tiles() {
  constexpr std::uint32_t kAmxBf16TileInt8 = (1U << 22U) | (1U << 24U) | (1U << 25U);
  constexpr std::uint32_t kTileState = (1U << 17U) | (1U << 18U);
  if (!has_bfloat16_dots() || !has(cpuid(7)[3], kAmxBf16TileInt8) ||
      !has(saved_state(), kTileState))
    return false;
#ifdef __linux__
  // Linux saves the tiles only for a process that has asked.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

}  // namespace

bool cpu_supports(InstructionSet set) {
  static const InstructionSet kWidest = widest_vectors();
  static const bool kHasDots = has_bfloat16_dots();
  static const bool kHasTiles = may_use_tiles();
  if (set == InstructionSet::kAmx) return kHasTiles;
  if (set == InstructionSet::kAvx512Bf16) return kHasDots;
  return set != InstructionSet::kNeon && set <= kWidest;
}

bool cpu_prefers(InstructionSet set) {
  // Intel's bfloat16 dot products are reported to be no faster than its float multiply-adds.
  static const bool kIsAmd = cpuid(0)[1] == 0x68747541;  // "Auth", of "AuthenticAMD".
  return cpu_supports(set) && (set != InstructionSet::kAvx512Bf16 || kIsAmd);
}

bool cpu_has_byte_dots(InstructionSet set) {
  static const bool kHasWide = has(cpuid(7)[2], 1U << 11U);
  static const bool kHasNarrow = cpuid(7)[0] >= 1 && has(cpuid(7, 1)[0], 1U << 4U);
  return set == InstructionSet::kAvx512 ? kHasWide : kHasNarrow;
}

FlushDenormals::FlushDenormals() : saved_(_mm_getcsr()) {
  constexpr unsigned kResultsAndOperands = 0x8040;
  _mm_setcsr(saved_ | kResultsAndOperands);
}

FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_); }

#else

// Every 64-bit Arm processor has NEON, and no other is given those kernels.
bool cpu_supports(InstructionSet set) { return set <= InstructionSet::kNeon; }
bool cpu_prefers(InstructionSet set) { return cpu_supports(set); }

bool cpu_has_byte_dots(InstructionSet /*set*/) {
#ifdef __ARM_FEATURE_DOTPROD
  return true;
#elif defined(__linux__) && defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(_M_ARM64)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) != 0;
#else
  return false;
#endif
}

FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;

#endif

}  // namespace maskwise::detail
