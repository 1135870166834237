// Where a call runs: its threads and its instruction set, or its GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace maskwise {

/// The last two are kAvx512, with bfloat16 inputs multiplied as they are.
enum class InstructionSet : std::uint8_t { kScalar, kNeon, kAvx2, kAvx512, kAvx512Bf16, kAmx };

std::string_view name(InstructionSet set);

/// The sets that both this build and this CPU have, in the order above.
std::vector<InstructionSet> available_instruction_sets();

/// The fastest available set that the environment variable MASKWISE_ISA allows.
InstructionSet default_instruction_set();

/// What the CUDA kernels were compiled for, such as "80 90"; empty in a build without them.
std::string_view cuda_architectures();

/// Versions are written as 12040 for 12.4, and are 0 where there is no such thing.
struct CudaVersions {
  int toolkit = 0;  ///< That the kernels were built with.
  int driver = 0;   ///< The latest CUDA that the driver serves.
  int gpus = 0;     ///< How many this process can reach.
};

CudaVersions cuda_versions();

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

/// A call on a GPU queues its work on the stream, and returns without waiting for it.
struct Gpu {
  int device = 0;
  void* stream = nullptr;  ///< A cudaStream_t.
  /// Gives device memory aligned to 16 bytes, or throws. It is let go while work on it is still
  /// queued, so it may be reused only in the stream's order. Empty stands for cudaMallocAsync.
  std::function<std::shared_ptr<void>(std::size_t bytes)> allocate{};
  bool deterministic = false;  ///< Make gradients bit-identical from run to run, at some cost.
  bool tf32 = false;  ///< Let float32 products round their factors to TF32, on the tensor cores.
};

/// Why calls on this GPU would throw, or nothing if they can run. The first time that a device is
/// asked about or used outside a capture, a few small calls run there, and are waited for and
/// compared with the CPU's.
std::string gpu_obstacle(const Gpu& gpu);

struct Runtime {
  int threads = default_threads();
  Executor* executor = nullptr;  ///< Null stands for maskwise's own pool.
  InstructionSet instruction_set = default_instruction_set();
  bool log = default_log();  ///< Print a line to stderr for each new kind of call.
  std::optional<Gpu> gpu{};  ///< Missing for the CPU.
  /// Clamp a mask's lengths, offsets and indices into range, as a GPU does, and throw for none.
  bool clamps_indices = false;
  /// Called on the calling thread, a few times a second while the CPU works. It may throw to stop
  /// the call, whose outputs are then unfinished.
  std::function<void()> poll{};
};

/// Times a few milliseconds of fp32 multiply-adds on registers, and returns FLOP per second.
double measure_fma_peak(const Runtime& runtime = {});

}  // namespace maskwise
