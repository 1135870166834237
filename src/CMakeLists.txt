find_package(Threads REQUIRED)

# All but the GPU's code, of which there are three builds: CUDA, none, and the tests' emulation.
add_library(
  maskwise_common OBJECT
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
  cpu/encoder.cpp
  cpu/explain.cpp
  cpu/forward.cpp
  cpu/int8.cpp
  cpu/run_finder.cpp
  cpu/schedule.cpp
  encoder/check.cpp
  encoder/chunk.cpp
  encoder/encoder.cpp
  encoder/self_attention.cpp
  encoder/tokens.cpp
  mask/arguments.cpp
  mask/array_scan.cpp
  mask/bias_copy.cpp
  mask/binder.cpp
  mask/blocks.cpp
  mask/division.cpp
  mask/float_sum.cpp
  mask/forest.cpp
  mask/grid.cpp
  mask/index_array.cpp
  mask/inventory.cpp
  mask/mask.cpp
  mask/planner.cpp
  mask/predicate.cpp
  mask/select.cpp
  mask/sequences.cpp
  mask/span_algebra.cpp
  mask/span_union.cpp
  mask/sparse_array.cpp
  mask/terms.cpp
  mask/wanted.cpp
  partition/demand.cpp
  partition/fingerprint.cpp
  partition/restricted.cpp
  plan/expand.cpp
  plan/key_sets.cpp
  plan/pairs.cpp
  plan/pictures.cpp
  report/report.cpp
  report/structure.cpp)

# Only explicit fma calls may fuse, so that both passes round each score alike.
add_library(maskwise_internals INTERFACE)
target_include_directories(maskwise_internals INTERFACE . ${PROJECT_SOURCE_DIR}/include)
target_compile_options(
  maskwise_internals
  INTERFACE $<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-Wall -Wextra -ffp-contract=off>
            $<$<COMPILE_LANG_AND_ID:CXX,MSVC>:/W3 /fp:precise /permissive- /bigobj /utf-8>)
target_link_libraries(maskwise_common PRIVATE maskwise_internals)

# The linker keeps the first copy of an inline function that it meets, so these come in order of
# what they need, and never under link-time optimisation.
function(add_kernels name source set)
  add_library(maskwise_${name} OBJECT cpu/kernels/${source})
  target_link_libraries(maskwise_${name} PRIVATE maskwise_internals)
  target_compile_definitions(maskwise_${name} PRIVATE MASKWISE_FOR_${set})
  target_compile_options(maskwise_${name} PRIVATE ${ARGN})
  set_target_properties(maskwise_${name} PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
  set(kernels ${kernels} $<TARGET_OBJECTS:maskwise_${name}> PARENT_SCOPE)
endfunction()

string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
elseif(MSVC)
  string(TOLOWER "${CMAKE_CXX_COMPILER_ARCHITECTURE_ID}" processor)
endif()

set(takes_flags $<NOT:$<CXX_COMPILER_ID:MSVC>>)
# GCC 12 would vectorise the loops around these vectors once more, slowly, and with loads that
# reach past the last row.
add_kernels(scalar kernels.cpp SCALAR $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-vectorize>)
if(processor MATCHES "^(x86_64|amd64|x64)$")
  if(MSVC)
    set(avx2_flags /arch:AVX2)
    set(avx512_flags /arch:AVX512)
  else()
    set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
    if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      # It spills vectors as if Windows aligned the stack to their size.
      list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
    endif()
    set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  endif()
  add_kernels(avx2 kernels.cpp AVX2 ${avx2_flags})
  add_kernels(avx512 kernels.cpp AVX512 ${avx512_flags})
  add_kernels(avx2_dots int8_kernels.cpp AVX2 ${avx2_flags} $<${takes_flags}:-mavxvnni>)
  add_kernels(avx512_dots int8_kernels.cpp AVX512 ${avx512_flags} $<${takes_flags}:-mavx512vnni>)
  set(vector_kernels ${kernels})
  set(vector_sets MASKWISE_X86_KERNELS)
  # Clang 16 can crash on vectors of bfloat16, and no Intel Mac has their instructions.
  if(NOT APPLE AND NOT (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 17))
    add_kernels(bf16 bf16_kernels.cpp AVX512 ${avx512_flags} $<${takes_flags}:-mavx512bf16>)
    set(bf16_sets MASKWISE_BF16_KERNELS)
  endif()
else()
  if(processor MATCHES "^(aarch64|arm64)$")
    add_kernels(neon kernels.cpp NEON)
    add_kernels(neon_dots int8_kernels.cpp NEON $<${takes_flags}:-march=armv8.2-a+dotprod>)
    set(vector_sets MASKWISE_ARM_KERNELS)
  endif()
  set(vector_kernels ${kernels})
endif()

# What the host does for a GPU.
add_library(
  maskwise_gpu OBJECT EXCLUDE_FROM_ALL
  gpu_check.cpp
  base/gpu/keeping.cpp
  base/gpu/stream.cpp
  cuda/choice.cpp
  cuda/explain.cpp
  cuda/host_biases.cpp
  cuda/passes.cpp
  mask/gpu/compiler.cpp
  mask/gpu/planner.cpp
  plan/gpu/transfer.cpp)
target_link_libraries(maskwise_gpu PRIVATE maskwise_internals)

# For the tests' emulation, which brings its own models of the bfloat16 instructions.
set(maskwise_vector_kernels ${vector_kernels} PARENT_SCOPE)
set(maskwise_vector_sets ${vector_sets} PARENT_SCOPE)

# A whole library, from the common objects and these sources.
function(add_maskwise name)
  add_library(${name} STATIC $<TARGET_OBJECTS:maskwise_common>
                             ${maskwise_SOURCE_DIR}/src/cpu/dispatch.cpp ${ARGN})
  target_compile_features(${name} PUBLIC cxx_std_20)
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${maskwise_SOURCE_DIR}/include>)
  target_link_libraries(${name} PRIVATE $<BUILD_INTERFACE:maskwise_internals> Threads::Threads)
endfunction()

include(cuda/toolkit.cmake)
if(NOT maskwise_cuda_obstacle)
  add_maskwise(
    maskwise
    ${kernels}
    $<TARGET_OBJECTS:maskwise_gpu>
    base/gpu/copies.cu
    base/gpu/driver.cpp
    cuda/kernels/plain_backward.cu
    cuda/kernels/plain_forward.cu
    cuda/kernels/preparation.cu
    cuda/kernels/row_passes.cu
    cuda/kernels/splits.cu
    cuda/kernels/tensor_backward.cu
    cuda/kernels/tensor_forward.cu
    mask/gpu/blocks.cu
    mask/gpu/scanning.cu
    mask/gpu/sorting.cu
    mask/gpu/summary.cu
    plan/gpu/words.cu)
  use_cuda(maskwise)
else()
  add_maskwise(maskwise ${kernels} no_gpu.cpp)
  # pip hides a build's warnings, so the library keeps the reason, in characters that any shell takes.
  string(REGEX REPLACE "[^-A-Za-z0-9_ .,:/+=()']" "'" reason "${maskwise_cuda_obstacle}")
  set_source_files_properties(no_gpu.cpp PROPERTIES COMPILE_DEFINITIONS MASKWISE_WHY_NO_CUDA="${reason}")
endif()
target_compile_definitions(maskwise PRIVATE ${vector_sets} ${bf16_sets})
add_library(maskwise::maskwise ALIAS maskwise)

include(package.cmake)
