// Runs on PyTorch's threads, through a function of its stable C interface, with no link to it.
#pragma once

#include <maskwise/runtime.h>

#include <cstdint>
#include <functional>

namespace maskwise::python {

class TorchExecutor final : public Executor {
 public:
  /// `address` is that of torch_parallel_for.
  explicit TorchExecutor(std::uintptr_t address)
      // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has only numbers for addresses.
      : parallel_for_(reinterpret_cast<ParallelFor>(address)) {}

  void run(int workers, const std::function<void()>& work) override {
    const auto call = [](std::int64_t, std::int64_t, const void* context) {
      (*static_cast<const std::function<void()>*>(context))();
    };
    if (parallel_for_(0, workers, 1, call, &work) != 0) work();  // Takes up any tasks left undone.
  }

 private:
  using Body = void (*)(std::int64_t begin, std::int64_t end, const void* context);
  using ParallelFor = std::int32_t (*)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                       Body, const void* context);

  ParallelFor parallel_for_;
};

}  // namespace maskwise::python
