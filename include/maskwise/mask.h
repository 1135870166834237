// Masks: which keys each query sees.
#pragma once

#include <maskwise/view.h>

#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

namespace maskwise {

namespace detail {
struct MaskNode;
}

/// An immutable expression. It owns lists, but reads views when it is planned, so they must live
/// until then. A default-constructed mask shows everything.
class Mask {
 public:
  Mask() = default;
  explicit Mask(std::shared_ptr<const detail::MaskNode> node) : node_(std::move(node)) {}

  const detail::MaskNode* node() const { return node_.get(); }

 private:
  std::shared_ptr<const detail::MaskNode> node_;
};

/// Lengths, ids or offsets: a list, or a view of integers of any width.
struct Indices {
  Indices(std::initializer_list<std::int64_t> list) : values(std::vector(list)) {}
  Indices(std::vector<std::int64_t> list) : values(std::move(list)) {}
  Indices(const ConstView& array) : values(array) {}

  std::variant<std::vector<std::int64_t>, ConstView> values;
};

/// Which query lines up with which key: the first with the first, or the last with the last.
enum class Align : std::uint8_t { kTopLeft, kBottomRight };

// causal, window and prefix count positions inside the sequence that the padding, documents and
// ragged masks joined to them by & define. Alone, they count in the whole array.

/// Query i sees key j when j <= i.
Mask causal(Align align = Align::kTopLeft);

/// Query i sees key j when i - left <= j <= i + right. A missing side is unbounded.
Mask window(std::optional<std::int64_t> left, std::optional<std::int64_t> right,
            Align align = Align::kTopLeft);

/// Every query of batch row b sees the first lengths[b] keys.
Mask prefix(Indices lengths);

// The next two hide nothing, and add to each score by j - i, counted and lined up as for `causal`.
// One of them can be joined to the whole mask, and only by &.

/// ALiBi. Adds -slopes[b, h] * |j - i|. `slopes` is [H] or [B, H].
Mask alibi(const ConstView& slopes, Align align = Align::kTopLeft);

/// Makes the call's bias a table that broadcasts to [B, H, 1, 2 R + 1], and adds its entry
/// clamp(j - i, -R, R) + R. The bias's gradient is then the table's.
Mask relative_bias(Align align = Align::kTopLeft);

/// Batch row b has key_lengths[b] real keys and, if given, query_lengths[b] real queries.
Mask padding(Indices key_lengths, std::optional<Indices> query_lengths = {});

/// A query sees the keys whose id equals its own, unless that is negative. [L] or [B, L].
Mask documents(Indices ids, std::optional<Indices> key_ids = {});

/// Sequence s takes the slot from offsets[s] to offsets[s + 1], or its first lengths[s] tokens.
/// Without key_offsets, keys are laid out as queries are.
Mask ragged(Indices offsets, std::optional<Indices> key_offsets = {},
            std::optional<Indices> lengths = {}, std::optional<Indices> key_lengths = {});

/// A query sees itself and its ancestors. `parents` is [L] or [B, L]: for each token an earlier
/// one, or -1 for a root. The tokens are the last L keys, and the queries the last of those. Any
/// keys before them are a cached prefix, from which the roots descend. causal, window and prefix
/// that & joins to a tree count depth in it.
Mask tree(Indices parents);

/// What becomes of a window at a grid's border: it moves inward, or is cut.
enum class Edges : std::uint8_t { kShift, kClip };

/// The tokens from `start` on are a row-major grid of one to three axes. On each axis a query sees
/// `size` keys, `dilation` apart, from size / 2 steps before itself. Those two have an entry for
/// each axis, or one for all. Tokens outside the grid are in no pair.
Mask neighborhood(const std::vector<std::int64_t>& shape, const std::vector<std::int64_t>& size,
                  const std::vector<std::int64_t>& dilation = {1}, Edges edges = Edges::kShift,
                  std::int64_t start = 0);

/// An array that broadcasts to [B, H, Lq, Lk]. Bool and integer entries show a pair unless they are
/// zero. Float entries are added to the scores, and hide a pair when they are -inf or lie 8,192 or
/// more below the largest among the row's otherwise visible keys.
Mask dense(const ConstView& array);

/// An array of 2 to 4 axes, given by its stored entries in any order. Repeated entries add up.
struct SparseArray {
  std::vector<std::int64_t> shape;
  std::vector<ConstView> coordinates;  ///< For each axis, an integer for each entry.
  ConstView values;
};

/// As `dense`, and a pair whose entry is not stored is hidden.
Mask sparse(SparseArray array);

/// Query i sees the keys listed in indices[..., i, :], whose leading axes broadcast to [B, H, Lq].
/// Negative entries are blanks, and a repeat counts once.
Mask select(const ConstView& indices);

/// The last blocks of a call may be short.
struct BlockSize {
  std::int64_t queries;
  std::int64_t keys;
};

/// As `dense` and `select`, with blocks in place of queries and keys. The array holds no floats.
Mask dense(const ConstView& array, BlockSize size);
Mask select(const ConstView& indices, BlockSize size);

/// Query i sees key j when `shows(batch, head, i, j)`. It is called on the thread that plans.
Mask predicate(std::function<bool(std::int64_t, std::int64_t, std::int64_t, std::int64_t)> shows);

/// Some pairs: the first index, and how many, along batch, head, query and key.
struct Region {
  std::array<std::int64_t, 4> first;
  std::array<std::int64_t, 4> size;
};

/// Some pairs, one by one: their batch rows, heads, queries and keys.
using PairList = std::array<std::vector<std::int64_t>, 4>;

using RegionReader = std::function<void(const ConstView&)>;

/// A predicate that answers for a region at once, by calling `read` once with a bool array that
/// broadcasts to it. An axis that it broadcasts along for one region, it must for all.
/// `answer_list`, if given, is asked instead where the rest of the mask shows few of a region's
/// pairs, and gives a bool for each pair.
Mask predicate_by_region(
    std::function<void(const Region&, const RegionReader& read)> answer,
    std::function<void(const PairList&, const RegionReader& read)> answer_list = {});

Mask operator&(const Mask& a, const Mask& b);
Mask operator|(const Mask& a, const Mask& b);
Mask operator~(const Mask& a);

}  // namespace maskwise
