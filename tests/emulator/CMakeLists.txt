# The library with its GPU kernels compiled for the host, where fibers stand for a GPU's threads.
find_package(Threads REQUIRED)
add_maskwise(
  maskwise_emulated
  $<TARGET_OBJECTS:maskwise_gpu>
  driver.cpp
  fiber.cpp
  machine.cpp
  planner_kernels.cpp
  plain_kernels.cpp
  tensor_kernels.cpp)
target_include_directories(maskwise_emulated PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
# Kernels read the same shared memory as several types.
target_compile_options(maskwise_emulated PRIVATE -fno-strict-aliasing $<$<CONFIG:Release>:-O2>)
