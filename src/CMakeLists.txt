find_package(Threads REQUIRED)

add_library(
  maskwise STATIC
  attention.cpp
  check.cpp
  base/parallel.cpp
  base/platform.cpp
  base/scratch.cpp
  base/tensor.cpp
  base/thread_pool.cpp
  cpu/backward.cpp
  cpu/bias_gradient.cpp
  cpu/block.cpp
  cpu/dispatch.cpp
  cpu/encoder.cpp
  cpu/explain.cpp
  cpu/forward.cpp
  cpu/run_finder.cpp
  cpu/schedule.cpp
  encoder/check.cpp
  encoder/encoder.cpp
  encoder/self_attention.cpp
  encoder/tokens.cpp
  mask/arguments.cpp
  mask/array_scan.cpp
  mask/division.cpp
  mask/float_layers.cpp
  mask/index_array.cpp
  mask/mask.cpp
  mask/planner.cpp
  mask/predicate.cpp
  mask/select.cpp
  mask/sequences.cpp
  mask/smallest_shape.cpp
  mask/span_algebra.cpp
  mask/sparse_array.cpp
  mask/terms.cpp
  plan/expand.cpp
  plan/key_sets.cpp
  report/report.cpp
  report/structure.cpp)
add_library(maskwise::maskwise ALIAS maskwise)
target_compile_features(maskwise PUBLIC cxx_std_20)
target_include_directories(maskwise PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_link_libraries(maskwise PRIVATE Threads::Threads)

# Only explicit fma calls may fuse, so that both passes round each score alike.
set(common_flags $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-Wall -Wextra -ffp-contract=off>)
target_compile_options(maskwise PRIVATE ${common_flags})

# The linker keeps the first copy of an inline function that it meets, so these come in order of
# what they need, and never under link-time optimisation.
function(add_kernels set)
  string(TOUPPER ${set} upper)
  add_library(maskwise_${set} OBJECT cpu/kernels/kernels.cpp)
  target_include_directories(maskwise_${set} PRIVATE . ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(maskwise_${set} PRIVATE MASKWISE_FOR_${upper})
  target_compile_options(maskwise_${set} PRIVATE ${common_flags} ${ARGN})
  set_target_properties(maskwise_${set} PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
  target_sources(maskwise PRIVATE $<TARGET_OBJECTS:maskwise_${set}>)
endfunction()

add_kernels(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  if(MSVC)
    set(avx2_flags /arch:AVX2)
    set(avx512_flags /arch:AVX512)
  else()
    set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
    set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  endif()
  add_kernels(avx2 ${avx2_flags})
  add_kernels(avx512 ${avx512_flags})
  target_compile_definitions(maskwise PRIVATE MASKWISE_X86_KERNELS)
endif()
