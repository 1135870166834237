// Where a call from Python runs.
#pragma once

#include <maskwise/runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "torch_executor.h"

namespace maskwise::python {

/// A count, and the address of torch_parallel_for. 0 stands for maskwise's own.
using Threads = std::pair<int, std::uintptr_t>;

/// The only thread on which Python handles signals.
inline unsigned long main_thread = 0;

inline void handle_signals() {
  const nanobind::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

/// Calls `use(runtime)` without the GIL. The environment is read before, while no Python thread can
/// be changing it.
template <class Use>
auto with_runtime(Threads threads, const Use& use) {
  TorchExecutor executor(threads.second);
  Runtime runtime;
  if (threads.first > 0) runtime.threads = threads.first;
  if (threads.second != 0) runtime.executor = &executor;
  if (PyThread_get_thread_ident() == main_thread) runtime.poll = handle_signals;
  const nanobind::gil_scoped_release release;
  return use(runtime);
}

/// An index, a stream, whether to be deterministic, `allocate(bytes) -> (address, owner)`, and
/// whether TF32 is allowed.
using GpuFields = std::tuple<int, std::uintptr_t, bool, nanobind::callable, bool>;
using Processor = std::variant<Threads, GpuFields>;

inline std::shared_ptr<void> allocate_by(nanobind::handle allocate, std::size_t bytes) {
  const nanobind::gil_scoped_acquire acquire;
  auto [address, owner] =
      nanobind::cast<std::pair<std::uintptr_t, nanobind::object>>(allocate(bytes));
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(address), [held = owner.release()](void* /*memory*/) {
            const nanobind::gil_scoped_acquire again;
            held.dec_ref();
          }};
}

template <class Use>
auto with_runtime(const Processor& processor, const Use& use) {
  if (const auto* threads = std::get_if<Threads>(&processor)) return with_runtime(*threads, use);
  const auto& [device, stream, deterministic, allocate, tf32] = std::get<GpuFields>(processor);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const Runtime runtime{.gpu = Gpu{device, reinterpret_cast<void*>(stream),
                                   std::bind_front(allocate_by, nanobind::handle(allocate)),
                                   deterministic, tf32}};
  const nanobind::gil_scoped_release release;
  return use(runtime);
}

}  // namespace maskwise::python
