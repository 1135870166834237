// Where a call runs: its threads and its instruction set.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace maskwise {

enum class InstructionSet : std::uint8_t { kScalar, kAvx2, kAvx512 };

std::string_view name(InstructionSet set);

/// The sets that both this build and this CPU have, slowest first.
std::vector<InstructionSet> available_instruction_sets();

/// The fastest available set that the environment variable MASKWISE_ISA allows.
InstructionSet default_instruction_set();

/// OMP_NUM_THREADS if it is set, and otherwise the CPUs that this process may run on.
int default_threads();

/// Whether the environment variable MASKWISE_LOG is set to anything but 0.
bool default_log();

/// Lends maskwise the host program's thread pool.
class Executor {
 public:
  virtual ~Executor() = default;

  /// Calls `work` at least once and at most `workers` times, at the same time if it can, and
  /// returns when those calls have. `work` never throws and never waits for another call.
  virtual void run(int workers, const std::function<void()>& work) = 0;
};

struct Runtime {
  int threads = default_threads();
  Executor* executor = nullptr;  ///< Null stands for maskwise's own pool.
  InstructionSet instruction_set = default_instruction_set();
  bool log = default_log();  ///< Print a line to stderr for each new kind of call.
};

/// Times a few milliseconds of fp32 multiply-adds on registers, and returns FLOP per second.
double measure_fma_peak(const Runtime& runtime = {});

}  // namespace maskwise
