// Brings what a GPU's plan adds to the scores to the host.
#include <memory>

#include "cuda/backend.h"
#include "plan/gpu/transfer.h"

namespace maskwise::detail::gpu {
namespace {

/// The copy keeps the strides, and so an axis that is broadcast.
Bias download_array(Tensor array) {
  Range bytes{0, size_of(array.dtype)};
  for (int axis = 0; axis < 4; ++axis) {
    const Index reach = (array.shape[axis] - 1) * array.strides[axis];
    (reach < 0 ? bytes.begin : bytes.end) += reach;
  }
  auto storage = std::make_shared<const Buffer>(bytes.size());
  driver::copy_to_host(storage->data(), array.data + bytes.begin, bytes.size(), nullptr);
  array.data = storage->data() - bytes.begin;
  return {array, std::move(storage)};
}

Bias download_listed(const Listed& listed) {
  auto copy = std::make_shared<ListedEntries>();
  copy->shape = listed.grid.shape;
  copy->starts = download(listed.starts, listed.grid.rows() + 1);
  copy->keys = download(listed.keys, copy->starts.back());
  copy->values = download(listed.values, copy->starts.back());
  return {.listed = std::move(copy)};
}

PlannedDistances download_distances(const PlanView& view) {
  PlannedDistances copy{.is_table = !view.slopes, .grid = view.anchor_grid};
  if (view.slopes) copy.slopes = download_array(view.slopes);
  copy.anchors = download(view.anchors, copy.grid.rows());
  for (Index batch = 0; view.ranks != nullptr && batch < copy.grid.shape[0]; ++batch) {
    const std::vector<Key> ranks = download(view.ranks + (batch * view.ranks_step), view.keys);
    copy.ranks.insert(copy.ranks.end(), ranks.begin(), ranks.end());
  }
  return copy;
}

}  // namespace

PlanData host_copy_with_biases(const PlanData& plan) {
  PlanData host = host_copy(plan);
  const Gpu gpu{.device = plan.gpu->device};
  const Stream stream(gpu);  // Makes the device current.
  const PlanView& view = plan.gpu->view;
  if (std::ranges::count(host.biased, 1) == 0) return host;
  const auto& floats = view.formula.floats;  // The call's bias comes first.
  for (int index = plan.covers_call_bias ? 1 : 0; index < floats.count; ++index) {
    host.biases.push_back(download_array(floats.items[index]));
  }
  for (const Tensor& array : view.biases) host.biases.push_back(download_array(array));
  for (const Listed& listed : view.listed_biases) host.biases.push_back(download_listed(listed));
  if (view.anchors != nullptr) host.distances = download_distances(view);
  return host;
}

}  // namespace maskwise::detail::gpu
