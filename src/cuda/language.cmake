# Turns CUDA on, for maskwise and for its probe alike. Any fault of the toolkit is fatal here.
enable_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA" OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  message(FATAL_ERROR "It is version ${CMAKE_CUDA_COMPILER_VERSION}; expected nvcc 12.0 or later.")
endif()
find_package(CUDAToolkit REQUIRED)

# CMake learnt in 3.25.2 how to ask nvcc for C++20.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)

function(compile_as_cuda target)
  set(flags --expt-relaxed-constexpr -Xfatbin=-compress-all)
  if(NOT MSVC)
    list(APPEND flags -Xcompiler=-fvisibility=hidden)
  endif()
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${flags}>)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()
