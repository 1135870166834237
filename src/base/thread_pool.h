// The pool for programs that have none to lend.
#pragma once

#include <maskwise/runtime.h>

namespace maskwise::detail {

/// Starts its threads when they are first needed, and again in the child of a fork.
Executor& own_thread_pool();

}  // namespace maskwise::detail
