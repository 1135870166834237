# The library with its GPU kernels compiled for the host, where fibers stand for a GPU's threads,
# and with models of the bfloat16 instructions.
find_package(Threads REQUIRED)
add_maskwise(
  maskwise_emulated
  ${maskwise_vector_kernels}
  $<TARGET_OBJECTS:maskwise_gpu>
  ${PROJECT_SOURCE_DIR}/src/cpu/kernels/bf16_kernels.cpp
  driver.cpp
  fiber.cpp
  machine.cpp
  planner_kernels.cpp
  plain_kernels.cpp
  tensor_kernels.cpp)
target_include_directories(maskwise_emulated PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(maskwise_emulated PRIVATE ${maskwise_vector_sets} MASKWISE_BF16_KERNELS)
# Kernels read the same shared memory as several types.
target_compile_options(maskwise_emulated PRIVATE -fno-strict-aliasing $<$<CONFIG:Release>:-O2>)
