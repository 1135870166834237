# Finds nvcc, unless MASKWISE_CUDA is OFF, and says how to compile with it.
if(MASKWISE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "maskwise: found no nvcc that works with this compiler; building for the CPU only")
    return()
  endif()
elseif(NOT MASKWISE_CUDA)
  return()
endif()

# Code for sm_80 also runs on sm_86 and sm_89. Later GPUs compile sm_90's PTX when they load it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The GPUs to compile for")
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)

function(use_cuda target)
  # CMake 3.25 can't ask nvcc for C++20 itself.
  set(flags -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all)
  if(NOT MSVC)
    list(APPEND flags -Xcompiler=-fvisibility=hidden)
  endif()
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${flags}>)
  string(REGEX REPLACE "-real|-virtual" "" numbers "${CMAKE_CUDA_ARCHITECTURES}")
  list(JOIN numbers " " numbers)
  set_source_files_properties(base/gpu/driver.cpp PROPERTIES COMPILE_DEFINITIONS
                                                             MASKWISE_CUDA_ARCHITECTURES="${numbers}")
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  if(MASKWISE_TESTS)
    set_source_files_properties(
      cuda/kernels/tensor_backward.cu cuda/kernels/tensor_forward.cu
      PROPERTIES COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warning-as-error")
  endif()
endfunction()
