// A backward task: its blocks add up the gradients of its keys, which are then written.
#pragma once

#include "cpu/kernels/attention/backward.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

inline Index sums_size(const Problem& problem, Range keys) {
  return backward_part_size(keys.size(), problem.head_size(), problem.value_size());
}

/// Writes the gradients of `keys`, which are 0 for those without a sum.
template <class T>
void write_key_gradients(const KeySums<T>& sums, Range keys, const Section& section,
                         const BackwardTensors& tensors) {
  const auto write = [&](Matrix<T> rows, const Tensor& gradient) {
    for (Index key = keys.begin; key < keys.end; ++key) {
      const Row row = gradient.row(section.batch, section.key_head, key);
      if (key + kRowsAhead < keys.end) prefetch_row(row, kRowsAhead * gradient.strides[2]);
      if (sums.keys.contains(key)) {
        store_row(rows[key - sums.keys.begin], row);
      } else {
        fill_row(row, 0);
      }
    }
  };
  write(sums.k, tensors.k_gradient);
  write(sums.v, tensors.v_gradient);
}

template <class Arithmetic>
void run_backward(const Problem& problem, const BackwardTensors& tensors, const BackwardTask& task,
                  Arithmetic arithmetic) {
  using T = typename Arithmetic::Sum;
  Scratch scratch;
  T* memory = task.part != nullptr ? reinterpret_cast<T*>(task.part)
                                   : scratch.take<T>(sums_size(problem, task.keys));
  clear(memory, sums_size(problem, task.keys));
  const KeySums<T> sums = KeySums<T>::in(memory, task.keys, problem);

  // A block holds each of its rows in both orders, and a gradient beside it.
  const Index features = 2 * (problem.head_size() + problem.value_size());
  const Section& all = task.section;
  Section section = block_of(problem, all, all.strips.begin, features);
  do {
    const Section next = block_of(problem, all, section.strips.end, features);
    Lookahead lookahead(Lookahead::pace_for(2 * kStripRows * section.strips.size()));
    if (next.strips.empty()) {
      // Any more would push the block's own rows out of the cache.
      const Range keys =
          overlap(task.owned_keys, {0, task.owned_keys.begin + (2 * kMaxBlockLanes)});
      lookahead.want(tensors.v_gradient, all.batch, all.key_head, keys);
      lookahead.want(tensors.k_gradient, all.batch, all.key_head, keys);
    } else {
      for (const Tensor* rows : {&tensors.out, &tensors.out_gradient, &problem.q}) {
        lookahead.want(*rows, problem, next);
      }
    }
    lookahead.want(tensors.q_gradient, problem, section);
    Block block(problem, section, keys_of(section));
    BlockBackward<Arithmetic>::run(problem, tensors, task, block, sums, lookahead, arithmetic);
    section = next;
  } while (!section.strips.empty());
  if (task.part == nullptr) write_key_gradients(sums, task.owned_keys, all, tensors);
}

template <class T>
void join_backward(const Problem& problem, const BackwardTensors& tensors,
                   std::span<const BackwardTask> tasks, Range keys) {
  Scratch scratch;
  const KeySums<T> all = KeySums<T>::in(scratch.take<T>(sums_size(problem, keys)), keys, problem);
  clear(all.k.data, sums_size(problem, keys));
  for (const BackwardTask& task : tasks) {
    const KeySums<T> part = KeySums<T>::in(reinterpret_cast<T*>(task.part), task.keys, problem);
    const Range both = overlap(keys, task.keys);
    if (both.empty()) continue;
    add_row(part.k[both.begin - task.keys.begin], all.k[both.begin - keys.begin],
            both.size() * all.k.stride);
    add_row(part.v[both.begin - task.keys.begin], all.v[both.begin - keys.begin],
            both.size() * all.v.stride);
  }
  write_key_gradients(all, keys, tasks[0].section, tensors);
}

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
