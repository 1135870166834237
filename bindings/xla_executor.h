// Runs on XLA's thread pool, which can only be given tasks, and may be running the caller too.
#pragma once

#include <maskwise/runtime.h>
#include <xla/ffi/api/ffi.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

namespace maskwise::python {

class XlaExecutor final : public Executor {
 public:
  explicit XlaExecutor(const xla::ffi::ThreadPool& pool) : pool_(pool) {}

  /// Waits only for tasks that have begun. Every thread of the pool may be in a call like this one,
  /// and then the queued tasks begin only after it has returned.
  void run(int workers, const std::function<void()>& work) override {
    const auto state = std::make_shared<State>();
    for (int worker = 1; worker < workers; ++worker) {
      pool_.Schedule([state, &work] {
        std::unique_lock lock(state->mutex);
        if (state->is_closed) return;
        ++state->working;
        lock.unlock();
        work();
        lock.lock();
        if (--state->working == 0) state->idle.notify_one();
      });
    }
    work();
    std::unique_lock lock(state->mutex);
    state->is_closed = true;
    state->idle.wait(lock, [&] { return state->working == 0; });
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable idle;
    int working = 0;
    bool is_closed = false;
  };

  xla::ffi::ThreadPool pool_;
};

}  // namespace maskwise::python
