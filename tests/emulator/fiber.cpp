// A fiber is entered by setcontext once. After that the compiler's own jumps switch stacks, at a
// fiftieth of the cost, since they leave the signal mask alone.
#include "emulator/fiber.h"

#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)   // NOLINT
#define __sanitizer_finish_switch_fiber(...)  // NOLINT
#endif

namespace maskwise::emulator {
namespace {

constexpr std::size_t kStackBytes = std::size_t{256} << 10U;

thread_local Fiber* beginning = nullptr;

// It can't be in the function that saved the registers.
[[gnu::noinline, gnu::no_sanitize_address]] void jump(void** registers) {
  __builtin_longjmp(registers, 1);
}

}  // namespace

Fiber::Fiber(void (*body)())
    : body_(body), stack_(std::make_unique_for_overwrite<std::byte[]>(kStackBytes)) {
  own_.stack = stack_.get();
  own_.stack_bytes = kStackBytes;
}

[[gnu::no_sanitize_address]] void Fiber::begin() {
  Fiber* const fiber = beginning;
  __sanitizer_finish_switch_fiber(nullptr, &fiber->caller_.stack, &fiber->caller_.stack_bytes);
  fiber->body_();
}

[[gnu::noinline, gnu::no_sanitize_address]] void Fiber::enter_first() {
  has_begun_ = true;
  beginning = this;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, begin, 0);
  setcontext(&context);
}

[[gnu::noinline, gnu::no_sanitize_address]] void Fiber::leave(Point& from, Point& to) {
  [[maybe_unused]] void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (__builtin_setjmp(from.registers) == 0) has_begun_ ? jump(to.registers) : enter_first();
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Fiber::resume() { leave(caller_, own_); }
void Fiber::yield() { leave(own_, caller_); }

}  // namespace maskwise::emulator
