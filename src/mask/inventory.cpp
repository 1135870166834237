// One walk over a mask's nodes. Whether its arrays agree in shape is left for the planner to check.
#include "mask/inventory.h"

#include <maskwise/plan.h>

#include "base/tensor.h"
#include "mask/index_array.h"
#include "mask/node.h"

namespace maskwise {
namespace detail {
namespace {

class Counter {
 public:
  explicit Counter(Inventory& found) : found_(found) {}

  void operator()(const Mask& mask) const {
    ++found_.leaves;
    if (mask.node() != nullptr) std::visit(*this, mask.node()->value);
  }
  void operator()(const Division& division) const {
    ++found_.divisions;
    std::visit(*this, division);
  }
  /// Only leaves come here.
  template <class Kind>
    requires std::is_same_v<Kind, Not> || std::is_same_v<Kind, All> || std::is_same_v<Kind, Any>
  void operator()(const Kind& /*node*/) const {}

  void operator()(const Band& /*band*/) const {}
  void operator()(const Grid& /*grid*/) const {}
  void operator()(const Blocks& blocks) const { std::visit(*this, blocks.picks); }
  void operator()(const Distances& distances) const {
    if (distances.slopes) locate(*distances.slopes);
  }
  void operator()(const Predicate& /*predicate*/) const { found_.has_opaque = true; }
  void operator()(const Prefix& mask) const { batch_from(1, {mask.lengths}); }
  void operator()(const Padding& mask) const {
    batch_from(1, {mask.key_lengths, mask.query_lengths});
  }
  void operator()(const Documents& mask) const { batch_from(2, {mask.ids, mask.key_ids}); }
  void operator()(const Ragged& mask) const {
    batch_from(2, {mask.offsets, mask.key_offsets, mask.lengths, mask.key_lengths});
  }
  void operator()(const Tree& mask) const { batch_from(2, {mask.parents}); }
  void operator()(const Dense& mask) const {
    found_.float_arrays += is_float(mask.array.dtype) ? 1 : 0;
    both_from(mask.array);
  }
  void operator()(const Select& mask) const { both_from(mask.indices); }
  void operator()(const SparseArray& array) const {
    found_.has_opaque = true;
    for (const ConstView& axis : array.coordinates) locate(axis);
    locate(array.values);
    both_from(array.shape);
  }

 private:
  static void broadcast(Index size, Index& so_far) {
    if (so_far == 1) so_far = size;
  }

  void locate(const ConstView& view) const {
    if (view.device == kHost) return;
    if (found_.gpu.has_value() && *found_.gpu != view.device) {
      fail("attention: the mask has arrays on ", device_text(*found_.gpu), " and on ",
           device_text(view.device), "; expected one GPU.");
    }
    found_.gpu = view.device;
  }

  /// The batch is the first axis of the arguments that have this rank.
  void batch_from(int rank, std::initializer_list<std::optional<Indices>> arguments) const {
    for (const std::optional<Indices>& indices : arguments) {
      if (!indices) continue;
      const ConstView view = view_of(*indices);
      locate(view);
      if (view.rank == rank) broadcast(view.shape[0], found_.batch);
    }
  }

  void both_from(const ConstView& view) const {
    locate(view);
    both_from(std::span(view.shape).first(std::clamp(view.rank, 0, kMaxRank)));
  }

  void both_from(std::span<const Index> sizes) const {
    if (sizes.size() >= 3) broadcast(sizes[sizes.size() - 3], found_.heads);
    if (sizes.size() >= 4) broadcast(sizes[sizes.size() - 4], found_.batch);
  }

  Inventory& found_;
};

}  // namespace

Inventory inventory_of(const Mask& mask) {
  Inventory found;
  for_each_part({&mask, 1}, is_one_of<Not, All, Any>, Counter(found));
  return found;
}

}  // namespace detail

Shape smallest_shape(const Mask& mask, std::int64_t queries, std::int64_t keys) {
  const detail::Inventory found = detail::inventory_of(mask);
  return {found.batch, found.heads, queries, keys};
}

}  // namespace maskwise
