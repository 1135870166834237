// Uninitialised working memory, aligned to cache lines.
#pragma once

#include <cstddef>
#include <memory>

#include "base/range.h"

namespace maskwise::detail {

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index bytes);

  std::byte* data() const { return data_.get(); }
  Index size() const { return size_; }

 private:
  struct Release {
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Release> data_;
  Index size_ = 0;
};

/// Hands out arrays that last as long as it does. Of a thread's Scratches, only the newest may be
/// taken from. The thread keeps the small arrays for later ones, which saves the page faults.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* take(Index count) {
    return reinterpret_cast<T*>(take_bytes(count * static_cast<Index>(sizeof(T))));
  }

 private:
  std::byte* take_bytes(Index bytes);

  struct Stack;
  Stack& stack_;
  std::size_t first_;
};

}  // namespace maskwise::detail
