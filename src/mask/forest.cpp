// Cuts trees into paths, and walks up along those.
#include "mask/forest.h"

#include <algorithm>

#include "base/parallel.h"
#include "mask/arguments.h"

namespace maskwise::detail {
namespace {

/// For each token, the child with the most descendants, or -1.
std::vector<Key> largest_children(const std::vector<Key>& parents) {
  std::vector<Key> sizes(parents.size(), 1);
  std::vector<Key> largest(parents.size(), -1);
  Ticker ticker;
  for (Key token = static_cast<Key>(parents.size()) - 1; token >= 0; --token, ticker.tick()) {
    const Key parent = parents[token];
    if (parent < 0) continue;
    sizes[parent] += sizes[token];
    if (largest[parent] < 0 || sizes[token] >= sizes[largest[parent]]) largest[parent] = token;
  }
  return largest;
}

}  // namespace

Forest::Forest(const Tree& tree, const Planning& planning)
    : parents_(parents_of(tree, planning.shape)),
      planning_(planning),
      cached_(static_cast<Key>(planning.shape.keys - parents_.size())) {}

std::vector<Key> Forest::read_parents(Index batch) const {
  std::vector<Key> parents(parents_.size());
  Ticker ticker;
  for (Index token = 0; token < parents_.size(); ++token, ticker.tick()) {
    const Index parent = parents_.at(batch, token);
    if ((parent < -1 || parent >= token) && !planning_.runtime.clamps_indices) {
      parents_.reject_entry(batch, token, "; expected an index below ", token,
                            ", since a parent comes before its child, or -1 for a root.");
    }
    parents[token] = static_cast<Key>(std::clamp<Index>(parent, -1, token - 1));
  }
  return parents;
}

void Forest::load(Index batch) {
  const std::vector<Key> parents = read_parents(batch);
  const std::vector<Key> next = largest_children(parents);
  tokens_.resize(parents.size());
  paths_.clear();
  keys_.clear();
  spans_.clear();
  Ticker ticker;
  for (Key first = 0; first < std::ssize(parents); ++first) {
    const Key parent = parents[first];
    if (parent >= 0 && next[parent] == first) continue;
    Path path{parent, parent < 0 ? cached_ : tokens_[parent].depth + 1,
              static_cast<Key>(keys_.size()), static_cast<Key>(spans_.size()), 0};
    for (Key token = first, depth = path.depth; token >= 0; token = next[token], ticker.tick()) {
      tokens_[token] = {static_cast<Key>(paths_.size()), depth++};
      keys_.push_back(cached_ + token);
    }
    append_list(std::span(keys_).subspan(path.first_key), planning_.sets, spans_);
    path.spans = static_cast<Key>(spans_.size()) - path.first_span;
    paths_.push_back(path);
  }
  loaded_batch_ = batch;
}

Key Forest::token_of(RowId row) {
  const Index batch = varies_by_batch() ? row.batch : 0;
  if (batch != loaded_batch_) load(batch);
  return static_cast<Key>(parents_.size() - planning_.shape.queries + row.query);
}

Index Forest::ancestor(Key token, Index depth) const {
  if (depth < cached_) return depth;
  const Path* path = &paths_[tokens_[token].path];
  while (path->depth > depth) path = &paths_[tokens_[path->parent].path];
  return keys_[path->first_key + depth - path->depth];
}

Place Forest::locate(RowId row) {
  const Key token = token_of(row);
  const Index depth = tokens_[token].depth;
  return {0, depth, depth + 1, depth + 1};
}

Range Forest::keys_at(RowId row, Range depths) {
  const Key token = token_of(row);
  depths = overlap(depths, {0, tokens_[token].depth + 1});
  if (depths.empty()) return {};
  return {ancestor(token, depths.begin), ancestor(token, depths.end - 1) + 1};
}

void Forest::append_ranks(std::vector<Key>& ranks) const {
  for (Key key = 0; key < cached_; ++key) ranks.push_back(key);
  for (const Token& token : tokens_) ranks.push_back(token.depth);
}

void Forest::find_keys(RowId row, std::vector<Span>& spans) {
  spans.clear();
  for (Key token = token_of(row); token >= 0;) {
    const Path& path = paths_[tokens_[token].path];
    const Key end = cached_ + token + 1;
    for (Key index = path.first_span + path.spans - 1; index >= path.first_span; --index) {
      const Span& span = spans_[index];
      if (span.begin < end) spans.push_back({span.begin, std::min(span.end, end), span.set});
    }
    token = path.parent;
  }
  if (cached_ > 0) spans.push_back({0, cached_, kSolid});
  std::ranges::reverse(spans);
}

}  // namespace maskwise::detail
