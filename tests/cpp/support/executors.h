// Executors at the two ends of what the interface allows.
#pragma once

#include <maskwise/runtime.h>

#include <algorithm>
#include <functional>
#include <thread>
#include <vector>

namespace maskwise::test {

/// Starts a new thread for each worker.
class SpawningExecutor : public Executor {
 public:
  void run(int workers, const std::function<void()>& work) override {
    most_workers_ = std::max(most_workers_, workers);
    std::vector<std::thread> threads(workers);
    for (std::thread& thread : threads) thread = std::thread(work);
    for (std::thread& thread : threads) thread.join();
  }

  int most_workers() const { return most_workers_; }

 private:
  int most_workers_ = 0;
};

/// Gives one worker, however many are asked for.
class BusyExecutor : public Executor {
 public:
  void run(int /*workers*/, const std::function<void()>& work) override { work(); }
};

}  // namespace maskwise::test
