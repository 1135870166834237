// All that depends on the operating system or on asking the CPU what it has.
#pragma once

#include <maskwise/runtime.h>

#include <string>

namespace maskwise::detail {

int process_id();

/// A variable's value, which is empty if it is not set.
std::string environment(const char* name);

#ifdef __MINGW32__
/// In place of a destructor: MinGW frees a thread's variables before it runs theirs.
void at_thread_exit(void (*release)(void*), void* object);
#endif

/// The CPUs that this process may run on.
int usable_cpus();

/// Whether the CPU has the set, and the operating system saves its registers.
bool cpu_supports(InstructionSet set);

/// Whether it also runs the set faster than the one before.
bool cpu_prefers(InstructionSet set);
/// Whether it has the instruction that multiplies and sums bytes, for a set that it supports.
bool cpu_has_byte_dots(InstructionSet set);

/// While it lives, this thread treats denormal numbers as zero. Softmax makes many, and x86
/// processors take up to a hundred times longer over each.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  [[maybe_unused]] unsigned saved_ = 0;
};

}  // namespace maskwise::detail
