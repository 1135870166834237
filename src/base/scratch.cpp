// Allocates working memory and keeps each thread's share between tasks.
#include "base/scratch.h"

#include <new>
#include <vector>

#include "base/platform.h"

namespace maskwise::detail {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr Index kLargestKept = Index{4} << 20;

}  // namespace

Buffer::Buffer(Index bytes)
    : data_(static_cast<std::byte*>(::operator new(bytes, kAlignment))), size_(bytes) {}

void Buffer::Release::operator()(std::byte* data) const { ::operator delete(data, kAlignment); }

struct Scratch::Stack {
  std::vector<Buffer> buffers;
  std::size_t taken = 0;

  static Stack& of_this_thread() {
#ifdef __MINGW32__
    thread_local Stack* const stack = [] {
      auto* made = new Stack;
      at_thread_exit([](void* own) { delete static_cast<Stack*>(own); }, made);
      return made;
    }();
    return *stack;
#else
    thread_local Stack stack;
    return stack;
#endif
  }
};

Scratch::Scratch() : stack_(Stack::of_this_thread()), first_(stack_.taken) {}

Scratch::~Scratch() {
  for (; stack_.taken > first_; --stack_.taken) {
    Buffer& buffer = stack_.buffers[stack_.taken - 1];
    if (buffer.size() > kLargestKept) buffer = {};
  }
}

std::byte* Scratch::take_bytes(Index bytes) {
  auto& [buffers, taken] = stack_;
  if (taken == buffers.size()) buffers.emplace_back(bytes);
  if (buffers[taken].size() < bytes) buffers[taken] = Buffer(bytes);
  return buffers[taken++].data();
}

}  // namespace maskwise::detail
