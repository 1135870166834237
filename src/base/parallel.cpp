// Deals tasks to threads through one atomic counter.
#include "base/parallel.h"

#include <atomic>
#include <exception>

#include "base/thread_pool.h"

namespace maskwise::detail {

void parallel_for(const Runtime& runtime, Index count, const std::function<void(Index)>& task) {
  const auto workers = static_cast<int>(std::min<Index>(runtime.threads, count));
  if (workers <= 1) {
    for (Index index = 0; index < count; ++index) task(index);
    return;
  }
  std::atomic<Index> next = 0;
  std::atomic_flag failed;
  std::exception_ptr error;
  Executor& executor = runtime.executor != nullptr ? *runtime.executor : own_thread_pool();
  executor.run(workers, [&] {
    try {
      for (Index index = next++; index < count; index = next++) task(index);
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

Runtime sized_for(const Runtime& runtime, double nanoseconds) {
  // Handing work to a thread that is already spinning takes a few microseconds.
  constexpr double kLeastPerThread = 8000;
  Runtime sized = runtime;
  sized.threads =
      static_cast<int>(std::clamp<double>(nanoseconds / kLeastPerThread, 1, runtime.threads));
  return sized;
}

}  // namespace maskwise::detail
