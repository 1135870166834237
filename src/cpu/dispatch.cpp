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

constexpr std::array<std::string_view, 6> kNames = {"scalar", "neon",       "avx2",
                                                    "avx512", "avx512bf16", "amx"};

// These two are null if this build or this CPU lacks the set.

const Bf16Kernels* find_bf16_kernels([[maybe_unused]] InstructionSet set) {
#ifdef MASKWISE_BF16_KERNELS
  for (const Bf16Kernels* kernels : {&kDotKernels, &kTileKernels}) {
    const bool is_a_model = kernels->vector_set == InstructionSet::kScalar;
    if (kernels->passes.set == set && (is_a_model || cpu_supports(set))) return kernels;
  }
#endif
  return nullptr;
}

const Kernels* find_kernels(InstructionSet set) {
  if (const Bf16Kernels* bf16 = find_bf16_kernels(set)) set = bf16->vector_set;
  if (set == InstructionSet::kScalar) return &scalar::kKernels;
#ifdef MASKWISE_X86_KERNELS
  if (set == InstructionSet::kAvx2 && cpu_supports(set)) return &avx2::kKernels;
  if (set == InstructionSet::kAvx512 && cpu_supports(set)) return &avx512::kKernels;
#elif defined(MASKWISE_ARM_KERNELS)
  if (set == InstructionSet::kNeon) return &neon::kKernels;
#endif
  return nullptr;
}

}  // namespace

const Kernels& kernels_for(InstructionSet set) {
  const Kernels* kernels = find_kernels(set);
  if (kernels == nullptr) fail("runtime: the ", name(set), " kernels can't run on this machine.");
  return *kernels;
}

const Bf16Kernels* bf16_kernels_for(InstructionSet set) { return find_bf16_kernels(set); }

std::vector<const Int8Unit*> int8_units(InstructionSet set) {
  std::vector<const Int8Unit*> units{&kernels_for(set).bytes};
  [[maybe_unused]] const auto offer = [&](const Int8Unit& dots) {
    if (dots.set == units[0]->set && cpu_has_byte_dots(dots.set)) units.push_back(&dots);
  };
#ifdef MASKWISE_X86_KERNELS
  offer(avx2::kByteDots);
  offer(avx512::kByteDots);
#elif defined(MASKWISE_ARM_KERNELS)
  offer(neon::kByteDots);
#endif
#ifdef MASKWISE_BF16_KERNELS
  if (set == InstructionSet::kAmx) units.push_back(&kByteTiles);
#endif
  return units;
}

const Passes& passes_for(const Problem& problem, InstructionSet set) {
  // Pairing the keys pays once each serves this many rows, and pairing a row this many keys.
  constexpr Index kLeast = 32;
  const Bf16Kernels* bf16 = bf16_kernels_for(set);
  if (bf16 != nullptr && problem.q.dtype == DType::kBFloat16 &&
      std::min(problem.group() * problem.shape.queries, problem.shape.keys) >= kLeast) {
    return bf16->passes;
  }
  const Kernels& kernels = kernels_for(set);
  return problem.q.dtype == DType::kFloat64 ? kernels.for_double : kernels.for_float;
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
  const std::string setting = detail::environment("MASKWISE_ISA");
  const bool is_capped = !setting.empty();
  const std::string_view wanted = is_capped ? std::string_view(setting) : kNames.back();
  const auto cap = std::ranges::find(kNames, wanted) - kNames.begin();
  if (cap == std::ssize(kNames)) {
    detail::fail("MASKWISE_ISA is '", setting,
                 "'; expected scalar, neon, avx2, avx512, avx512bf16 or amx.");
  }
  for (auto index = cap;; --index) {
    const auto set = static_cast<InstructionSet>(index);
    const bool is_wanted = (is_capped && index == cap) || detail::cpu_prefers(set);
    if (is_wanted && find_kernels(set) != nullptr) return set;
  }
}

int default_threads() {
  static const int kThreads = [] {
    constexpr long kMostThreads = 1024;
    const long threads = std::strtol(detail::environment("OMP_NUM_THREADS").c_str(), nullptr, 10);
    return threads > 0 ? static_cast<int>(std::min(threads, kMostThreads)) : detail::usable_cpus();
  }();
  return kThreads;
}

double measure_fma_peak(const Runtime& runtime) {
  constexpr Index kTasksPerThread = 64;
  constexpr Index kRounds = 50000;
  const auto& kernels = detail::cpu::kernels_for(runtime.instruction_set);
  std::atomic<Index> flop = 0;
  const auto start = std::chrono::steady_clock::now();
  detail::parallel_for(runtime, kTasksPerThread * runtime.threads,
                       [&](Index) { flop += static_cast<Index>(kernels.spin_fma(kRounds)); });
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  return static_cast<double>(flop) / time.count();
}

}  // namespace maskwise
