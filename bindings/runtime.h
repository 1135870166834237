// Where a call from Python runs.
#pragma once

#include <maskwise/runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>

#include "torch_executor.h"

namespace maskwise::python {

/// A count, and the address of torch_parallel_for. 0 stands for maskwise's own.
using Threads = std::pair<int, std::uintptr_t>;

/// Calls `use(runtime)` without the GIL. The environment is read before, while no Python thread can
/// be changing it.
template <class Use>
auto with_runtime(Threads threads, const Use& use) {
  TorchExecutor executor(threads.second);
  Runtime runtime;
  if (threads.first > 0) runtime.threads = threads.first;
  if (threads.second != 0) runtime.executor = &executor;
  const nanobind::gil_scoped_release release;
  return use(runtime);
}

}  // namespace maskwise::python
