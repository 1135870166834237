// Picks a tensor-core kernel for a call's dtype and head sizes, and starts it.
#pragma once

#include "base/gpu/kernel.h"
#include "cuda/kernels.h"

namespace maskwise::detail::gpu {

template <class Element, Widths kWidths, std::size_t kIndex = 0, class Use>
void with_width(int width, const Use& use) {
  constexpr int kWidth = kTileWidths[kIndex];
  if constexpr (has_tile(sizeof(Element), kWidth, kWidths)) {
    if (width == kWidth) use(Element{}, std::integral_constant<int, kWidth>{});
  }
  if constexpr (kIndex + 1 < kTileWidths.size())
    with_width<Element, kWidths, kIndex + 1>(width, use);
}

/// Calls `use(Element{}, width)`, with the `tile_width` as a type.
template <Widths kWidths, class Use>
void with_tensor_shape(const Call& call, const Use& use) {
  const int width = tile_width(call.q, call.v, kWidths);
  with_float_type(call.q.dtype,
                  [&]<class Element>(Element) { with_width<Element, kWidths>(width, use); });
}

/// Puts a kernel's sizes into its name, for profilers and for tools/kernel-counts.
template <class Kernel, int kTileQueries, int kTileKeys, int kBlockThreads, int kBlockSharedBytes>
struct Labelled : Kernel {};

template <class Kernel>
void launch_tiles(const Stream& stream, Index blocks, const typename Kernel::Arguments& arguments) {
  static_assert(Kernel::kSharedBytes <= kMostSharedBytes);
  launch<Labelled<Kernel, Kernel::kQueries, Kernel::kKeys, Kernel::kThreads, Kernel::kSharedBytes>>(
      stream, blocks, Kernel::kSharedBytes, arguments);
}

}  // namespace maskwise::detail::gpu
