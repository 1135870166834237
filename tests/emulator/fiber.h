// A function with a stack of its own, which runs until it yields.
#pragma once

#include <cstddef>
#include <memory>

namespace maskwise::emulator {

class Fiber {
 public:
  /// `body` never returns.
  explicit Fiber(void (*body)());

  void resume();
  /// Called by the body, to go back to where it was resumed.
  void yield();

 private:
  /// Where some code goes on, and on which stack.
  struct Point {
    void* registers[5]{};
    const void* stack = nullptr;
    std::size_t stack_bytes = 0;
  };

  static void begin();
  void enter_first();
  void leave(Point& from, Point& to);

  void (*body_)();
  std::unique_ptr<std::byte[]> stack_;
  bool has_begun_ = false;
  Point own_;
  Point caller_;
};

}  // namespace maskwise::emulator
