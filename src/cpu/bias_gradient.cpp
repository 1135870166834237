// A slab is the part of the bias that one slice reads. Tasks that share a slab run one after
// another, in a queue. A slab with too much work for one thread gets several queues, and all but
// the first of those add to a private copy.
#include "cpu/bias_gradient.h"

#include <cstring>

#include "base/scratch.h"
#include "cpu/pass.h"

namespace maskwise::detail::cpu {
namespace {

struct Queue {
  std::byte* slab;
  Buffer copy;
  std::vector<const BackwardTask*> tasks;
  double nanoseconds = 0;
};

template <class T>
void add_copies(const std::vector<Queue>& queues, Range bytes) {
  for (const Queue& queue : queues) {
    if (queue.copy.data() == nullptr) continue;
    auto* total = reinterpret_cast<T*>(queue.slab + bytes.begin);
    const auto* part = reinterpret_cast<const T*>(queue.copy.data() + bytes.begin);
    for (std::size_t index = 0; index < bytes.size() / sizeof(T); ++index)
      total[index] += part[index];
  }
}

void for_byte_ranges(const Runtime& runtime, Index bytes, const std::function<void(Range)>& use) {
  constexpr Index kStep = Index{1} << 18;
  parallel_for(runtime, divide_up(bytes, kStep),
               [&](Index part) { use({part * kStep, std::min(bytes, (part + 1) * kStep)}); });
}

}  // namespace

void run_with_bias_gradient(const Problem& problem, const Tensor& gradient,
                            const std::vector<BackwardTask>& tasks, const Runtime& runtime,
                            const std::function<void(const BackwardTask&)>& run) {
  const Index element = size_of(gradient.dtype);
  const Index slab_bytes = (gradient.shape[1] > 1 ? problem.group() : 1) * gradient.shape[2] *
                           gradient.shape[3] * element;
  const auto slab_of = [&](const BackwardTask* task) {
    return gradient.row(task->section.batch, task->section.key_head * problem.group(), 0).data;
  };
  std::vector<const BackwardTask*> order;
  double total = 0;
  for (const BackwardTask& task : tasks) {
    order.push_back(&task);
    total += task.nanoseconds;
  }
  std::ranges::stable_sort(order, {}, slab_of);

  // If every row has its own row of the bias, tasks can't meet, and each is a queue.
  const bool is_shared = gradient.shape[0] * gradient.shape[1] * gradient.shape[2] <
                         problem.shape.batch * problem.shape.heads * problem.shape.queries;
  std::vector<Queue> queues;
  for (const BackwardTask* task : order) {
    const bool same_slab = is_shared && !queues.empty() && queues.back().slab == slab_of(task);
    if (!same_slab ||
        queues.back().nanoseconds + (task->nanoseconds / 2) > total / runtime.threads) {
      queues.push_back({slab_of(task), same_slab ? Buffer(slab_bytes) : Buffer(), {}});
    }
    queues.back().tasks.push_back(task);
    queues.back().nanoseconds += task->nanoseconds;
  }

  for_byte_ranges(runtime, gradient.elements() * element,
                  [&](Range bytes) { std::memset(gradient.data + bytes.begin, 0, bytes.size()); });
  run_heaviest_first(runtime, queues, [&](const Queue& queue) {
    Tensor slab = gradient;
    slab.data = queue.slab;
    if (queue.copy.data() != nullptr)
      slab.data = static_cast<std::byte*>(std::memset(queue.copy.data(), 0, slab_bytes));
    for (const BackwardTask* planned : queue.tasks) {
      BackwardTask task = *planned;
      task.bias_gradient = slab;
      run(task);
    }
  });
  for_byte_ranges(runtime, slab_bytes, [&](Range bytes) {
    gradient.dtype == DType::kFloat64 ? add_copies<double>(queues, bytes)
                                      : add_copies<float>(queues, bytes);
  });
}

}  // namespace maskwise::detail::cpu
