# Needs Clang, and "fuzzer-no-link" in MASKWISE_SANITIZE.
add_executable(fuzz_arguments arguments.cpp)
target_link_libraries(fuzz_arguments PRIVATE maskwise::maskwise -fsanitize=fuzzer)
