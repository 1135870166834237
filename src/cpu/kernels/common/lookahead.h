// Brings rows into the L2 cache a little at a time, while products keep the core busy. With a mask
// that leaves each row few keys, waiting for memory would otherwise take a third of the time.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/block.h"
#include "cpu/simd/simd.h"

namespace maskwise::detail::cpu::MASKWISE_ISA {

class Lookahead {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only `count_` requests are read.
  explicit Lookahead(Index pace) : pace_(pace) {}

  /// The pace that keeps up with work that uses each line for so many vector multiply-adds.
  static Index pace_for(Index multiply_adds) {
    return divide_up(128, std::max<Index>(multiply_adds, 16));
  }

  /// Queues the rows of K or V that come next, ahead of all else, and drops those queued before.
  void want_keys(const Problem& problem, const Block& block, Range keys) {
    count_ = std::min(count_, lasting_);
    lasting_ = count_;
    push(problem.v, block.batch(), block.key_head(), keys);
    push(problem.k, block.batch(), block.key_head(), keys);
  }

  /// Queues a tensor's rows for these tokens. The last to be queued are fetched first.
  void want(const Tensor& tensor, Index batch, Index head, Range tokens) {
    push(tensor, batch, head, tokens);
    lasting_ = count_;
  }

  /// The same for the queries of a section.
  void want(const Tensor& tensor, const Problem& problem, const Section& section) {
    if (section.rows.empty()) return;
    const RowOrder order(problem);
    const RowId first = order.id(section.batch, section.key_head, section.rows.begin);
    const RowId last = order.id(section.batch, section.key_head, section.rows.end - 1);
    const Range heads = order.heads_between(first, last);
    for (Index head = heads.begin; head < heads.end && count_ + 2 < kMostRequests; ++head) {
      want(tensor, section.batch, head, {first.query, last.query + 1});
    }
  }

  /// Fetches about as many lines as memory delivers during so many vector multiply-adds.
  MASKWISE_INLINE void advance(Index multiply_adds) {
    advance_by_lines(pace_ * (std::min<Index>(multiply_adds / 128, 16) + 1));
  }

  MASKWISE_INLINE void advance_by_lines(Index lines) {
    if (count_ > 0) fetch(lines);
  }

 private:
  static constexpr Index kMostRequests = 18;
  static constexpr Index kLineBytes = 64;
  static constexpr Index kLikelyCached = Index{256} << 10;  // Bytes of a whole tensor.

  struct Request {
    const std::byte* row;
    Index row_bytes;
    Index step;
    Index rows;
    Index done;  // Bytes of `row`.
  };

  void push(const Tensor& tensor, Index batch, Index head, Range tokens) {
    const Index element = size_of(tensor.dtype);
    if (tokens.empty() || tensor.strides[3] != element || count_ == kMostRequests) return;
    if (tensor.elements() * element < kLikelyCached) return;
    requests_[count_++] = {tensor.row(batch, head, tokens.begin).data, tensor.shape[3] * element,
                           tensor.strides[2], tokens.size(), 0};
  }

  MASKWISE_NOINLINE void fetch(Index lines) {
    Request request = requests_[count_ - 1];
    for (; lines > 0; --lines) {
      prefetch(request.row + request.done);
      request.done += kLineBytes;
      if (request.done < request.row_bytes) continue;
      if (--request.rows == 0) {
        --count_;
        return;
      }
      request.row += request.step;
      request.done = 0;
    }
    requests_[count_ - 1] = request;
  }

  Index pace_;
  Index count_ = 0;
  Index lasting_ = 0;  // The requests from this one on are those of `want_keys`.
  std::array<Request, kMostRequests> requests_;
};

}  // namespace maskwise::detail::cpu::MASKWISE_ISA
