// The two sides of a backward kernel. Its thread blocks own some keys, which queries visit, or some
// queries, which keys visit. Either way each side has two tensors: K and V, or Q and the output's
// gradient. The first ones' product gives the scores, and the second ones' the weights' gradients.
#pragma once

#include "cuda/kernels/walk.h"

namespace maskwise::detail::gpu {

/// Some tokens of one head, from `first` on.
struct Side {
  const Tensor& scored;
  const Tensor& valued;
  Key head;
  Key first;
};

MASKWISE_DEVICE Side side_of(const Backward& pass, const Tile& tile, Owner which) {
  const Call& call = pass.call;
  if (which == Owner::kQueries) return {call.q, pass.out_gradient, tile.head, tile.query};
  return {call.k, call.v, tile.head / call.group, tile.key};
}

constexpr Owner other_than(Owner owner) {
  return owner == Owner::kKeys ? Owner::kQueries : Owner::kKeys;
}

template <Owner kOwner, int kOwned, int kVisitors>
MASKWISE_DEVICE auto walk_of(const Backward& pass, RowId first) {
  if constexpr (kOwner == Owner::kKeys) {
    return QueryWalk<kVisitors, kOwned>(pass, first);
  } else {
    return KeyWalk<kOwned, kVisitors>(pass.call, {first});
  }
}

}  // namespace maskwise::detail::gpu
