// Finds the batch size and the heads that a mask's arrays imply.
#include <maskwise/plan.h>

#include "base/tensor.h"
#include "mask/index_array.h"
#include "mask/node.h"

namespace maskwise {
namespace detail {
namespace {

/// Whether the arrays agree with one another is left for the planner to check.
class ShapeFinder {
 public:
  explicit ShapeFinder(Shape& shape) : shape_(shape) {}

  void operator()(const Mask& mask) const {
    if (mask.node() != nullptr) std::visit(*this, mask.node()->value);
  }
  void operator()(const Division& division) const { std::visit(*this, division); }
  void operator()(const Not& negation) const { (*this)(negation.operand); }
  void operator()(const All& all) const { std::ranges::for_each(all.operands, *this); }
  void operator()(const Any& any) const { std::ranges::for_each(any.operands, *this); }

  void operator()(const Band& /*band*/) const {}
  void operator()(const Alibi& /*alibi*/) const {}
  void operator()(const Predicate& /*predicate*/) const {}
  void operator()(const Prefix& mask) const { batch_from(1, {mask.lengths}); }
  void operator()(const Padding& mask) const {
    batch_from(1, {mask.key_lengths, mask.query_lengths});
  }
  void operator()(const Documents& mask) const { batch_from(2, {mask.ids, mask.key_ids}); }
  void operator()(const Ragged& mask) const {
    batch_from(2, {mask.offsets, mask.key_offsets, mask.lengths, mask.key_lengths});
  }
  void operator()(const Dense& mask) const { both_from(mask.array); }
  void operator()(const Select& mask) const { both_from(mask.indices); }
  void operator()(const SparseArray& array) const { both_from(array.shape); }

 private:
  static void broadcast(Index size, Index& so_far) {
    if (so_far == 1) so_far = size;
  }

  /// The batch is the first axis of the arguments that have this rank.
  void batch_from(int rank, std::initializer_list<std::optional<Indices>> arguments) const {
    for (const std::optional<Indices>& indices : arguments) {
      if (!indices) continue;
      const ConstView view = view_of(*indices);
      if (view.rank == rank) broadcast(view.shape[0], shape_.batch);
    }
  }

  void both_from(const ConstView& view) const {
    check_view(view, "mask");
    both_from(std::span(view.shape).first(view.rank));
  }

  void both_from(std::span<const Index> sizes) const {
    if (sizes.size() >= 3) broadcast(sizes[sizes.size() - 3], shape_.heads);
    if (sizes.size() >= 4) broadcast(sizes[sizes.size() - 4], shape_.batch);
  }

  Shape& shape_;
};

}  // namespace
}  // namespace detail

Shape smallest_shape(const Mask& mask, std::int64_t queries, std::int64_t keys) {
  Shape shape{1, 1, queries, keys};
  const detail::ShapeFinder find(shape);
  find(mask);
  return shape;
}

}  // namespace maskwise
