// Builds and throws the library's errors.
#pragma once

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

namespace maskwise::detail {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::invalid_argument(text(parts...));
}

/// A std::bad_alloc that says what the memory was for.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // A string whose copies can't throw.
};

}  // namespace maskwise::detail
