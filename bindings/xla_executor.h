// Runs on XLA's thread pool, which can only be given tasks, and may be running the caller too.
#pragma once

#include <maskwise/runtime.h>
#include <xla/ffi/api/ffi.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

namespace maskwise::python {

class XlaExecutor final : public Executor {
 public:
  explicit XlaExecutor(const xla::ffi::ThreadPool& pool) : pool_(pool) {}

  /// Waits only for tasks that have begun. Every thread of the pool may be in a call like this one,
  /// and then the queued tasks begin only after it has returned.
  void run(int workers, const std::function<void()>& work) override {
    const auto state = std::make_shared<std::atomic<std::uint32_t>>(0);
    for (int worker = 1; worker < workers; ++worker) {
      pool_.Schedule([state, &work] {
        std::uint32_t seen = state->load();
        while (seen < kClosed && !state->compare_exchange_weak(seen, seen + 1)) {
        }
        if (seen >= kClosed) return;
        work();
        if (--*state == kClosed) state->notify_one();
      });
    }
    work();
    for (std::uint32_t seen = *state += kClosed; seen != kClosed; seen = *state) state->wait(seen);
  }

 private:
  /// The state counts the tasks at work, plus this once no more may begin.
  static constexpr std::uint32_t kClosed = 1U << 31U;

  xla::ffi::ThreadPool pool_;
};

}  // namespace maskwise::python
