// Widens a table of blocks to one of tokens. A warp takes a query.
#include "mask/gpu/kernels.h"
#include "plan/gpu/reading.h"

namespace maskwise::detail::gpu {
namespace {

struct WidenBlocks {
  static constexpr int kThreads = 128;

  struct Arguments {
    Table small;
    RowGrid grid;
    Index listed;
    Key block_queries;
    Key block_keys;
    Key keys;
    Index* starts;  // For lists, each of whose entries gets a stretch.
    Word* bits;     // For bits. The first query of a block writes them.
    Stretch* stretches;
  };

  static MASKWISE_DEVICE Key first_key(const Arguments& a, Index block) {
    return static_cast<Key>(smaller<Index>(block * a.block_keys, a.keys));
  }

  static MASKWISE_DEVICE void widen_list(const Arguments& a, Index row, const Stretch& blocks) {
    for (Index at = lane_index(); at < a.listed; at += kLanes) {
      const Index block = at < blocks.count ? blocks.list[at] : a.keys;
      const bool repeats = at > 0 && at < blocks.count && blocks.list[at - 1] == block;
      a.stretches[(row * a.listed) + at] = {first_key(a, repeats ? block + 1 : block),
                                            first_key(a, block + 1),
                                            nullptr,
                                            nullptr,
                                            0,
                                            0,
                                            false};
    }
    if (lane_index() > 0) return;
    if (row == 0) a.starts[0] = 0;
    a.starts[row + 1] = (row + 1) * a.listed;
  }

  static MASKWISE_DEVICE Word wide_word(const Arguments& a, const Stretch& blocks, Key first) {
    Word word = 0;
    for (Key block = first / a.block_keys; first_key(a, block) < smaller(first + 32, a.keys);
         ++block) {
      if (((word_of(blocks, block / 32 * 32) >> (block % 32)) & 1U) != 0)
        word |= word_between(first_key(a, block), first_key(a, block + 1), first);
    }
    return word;
  }

  static MASKWISE_DEVICE void run(const Arguments& a) {
    const Index row = job_of_warp<WidenBlocks>();
    if (row >= a.grid.rows()) return;
    const RowId id = a.grid.id(row);
    const Index small_row = a.small.grid.index({id.batch, id.head, id.query / a.block_queries});
    const Stretch& blocks = a.small.stretches[small_row];
    if (a.listed > 0) {
      widen_list(a, row, blocks);
      return;
    }
    const auto words = static_cast<Key>(divide_up(a.keys, kWordBits));
    Word* bits = blocks.bits == nullptr ? nullptr : a.bits + (small_row * words);
    if (bits != nullptr && id.query % a.block_queries == 0) {
      for (Key word = lane_index(); word < words; word += kLanes)
        bits[word] = wide_word(a, blocks, word * 32);
    }
    if (lane_index() > 0) return;
    a.stretches[row] = {
        first_key(a, blocks.begin), first_key(a, blocks.end), nullptr, bits, words, 0, false};
  }
};

}  // namespace

Table widen_blocks(Stream& stream, const Table& small, Index listed, BlockSize size,
                   const Shape& shape) {
  RowGrid grid = small.grid;
  if (grid.shape[2] > 1) grid.shape[2] = shape.queries;
  auto* starts = listed > 0 ? stream.take<Index>(grid.rows() + 1) : nullptr;
  auto* bits = listed > 0 ? nullptr
                          : stream.take<Word>(small.grid.rows() * divide_up(shape.keys, kWordBits));
  auto* stretches = stream.take<Stretch>(grid.rows() * std::max<Index>(listed, 1));
  launch_warps<WidenBlocks>(
      stream, grid.rows(), 0,
      {small, grid, listed, static_cast<Key>(std::min(size.queries, shape.queries)),
       static_cast<Key>(std::min(size.keys, shape.keys)), static_cast<Key>(shape.keys), starts,
       bits, stretches});
  return {grid, starts, stretches};
}

}  // namespace maskwise::detail::gpu
