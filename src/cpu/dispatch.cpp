// Chooses the instruction set and the number of threads.
#include <maskwise/runtime.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>

#include "base/error.h"
#include "base/parallel.h"
#include "base/platform.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"

namespace maskwise {
namespace detail::cpu {
namespace {

constexpr std::array<std::string_view, 3> kNames = {"scalar", "avx2", "avx512"};

/// Null if this build or this CPU lacks the set.
const Kernels* find_kernels(InstructionSet set) {
  if (set == InstructionSet::kScalar) return &scalar::kKernels;
#ifdef MASKWISE_X86_KERNELS
  if (set == InstructionSet::kAvx2 && cpu_supports(set)) return &avx2::kKernels;
  if (set == InstructionSet::kAvx512 && cpu_supports(set)) return &avx512::kKernels;
#endif
  return nullptr;
}

}  // namespace

const Kernels& kernels_for(InstructionSet set) {
  const Kernels* kernels = find_kernels(set);
  if (kernels == nullptr) fail("runtime: the ", name(set), " kernels can't run on this machine.");
  return *kernels;
}

const Scanner& scanner(const Runtime& runtime) {
  return kernels_for(runtime.instruction_set).scanner;
}

}  // namespace detail::cpu

using detail::Index;
using detail::cpu::find_kernels;
using detail::cpu::kNames;

std::string_view name(InstructionSet set) { return kNames.at(static_cast<std::size_t>(set)); }

std::vector<InstructionSet> available_instruction_sets() {
  std::vector<InstructionSet> sets;
  for (std::size_t index = 0; index < kNames.size(); ++index) {
    const auto set = static_cast<InstructionSet>(index);
    if (find_kernels(set) != nullptr) sets.push_back(set);
  }
  return sets;
}

InstructionSet default_instruction_set() {
  const char* setting = std::getenv("MASKWISE_ISA");
  const std::string_view cap = setting != nullptr && *setting != '\0' ? setting : kNames.back();
  auto index = std::ranges::find(kNames, cap) - kNames.begin();
  if (index == std::ssize(kNames)) {
    detail::fail("MASKWISE_ISA is '", cap, "'; expected scalar, avx2 or avx512.");
  }
  while (find_kernels(static_cast<InstructionSet>(index)) == nullptr) --index;
  return static_cast<InstructionSet>(index);
}

int default_threads() {
  static const int kThreads = [] {
    constexpr long kMostThreads = 1024;
    const char* setting = std::getenv("OMP_NUM_THREADS");
    const long threads = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
    return threads > 0 ? static_cast<int>(std::min(threads, kMostThreads)) : detail::usable_cpus();
  }();
  return kThreads;
}

double measure_fma_peak(const Runtime& runtime) {
  constexpr Index kTasksPerThread = 64;
  constexpr Index kRounds = 50000;
  const auto& kernels = detail::cpu::kernels_for(runtime.instruction_set);
  std::atomic<double> flop = 0;
  const auto start = std::chrono::steady_clock::now();
  detail::parallel_for(runtime, kTasksPerThread * runtime.threads,
                       [&](Index) { flop += kernels.spin_fma(kRounds); });
  return flop / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace maskwise
