# Decides whether this build has the CUDA kernels. If not, maskwise_cuda_obstacle says why.

# Gives what keeps the probe from building, or nothing. It runs as a CMake of its own, because a
# failure of enable_language can't be caught.
function(probe_cuda result)
  set(settings -G ${CMAKE_GENERATOR})
  foreach(name GENERATOR_PLATFORM GENERATOR_TOOLSET MAKE_PROGRAM TOOLCHAIN_FILE CXX_COMPILER
               CUDA_COMPILER CUDA_HOST_COMPILER CUDA_FLAGS CUDA_ARCHITECTURES)
    if(CMAKE_${name})
      string(REPLACE ";" "\\;" value "${CMAKE_${name}}")
      list(APPEND settings "-DCMAKE_${name}=${value}")
    endif()
  endforeach()
  set(${result} "" PARENT_SCOPE)
  if(settings STREQUAL MASKWISE_PROBED)
    return()
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/probe)
  set(capture RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  execute_process(COMMAND ${CMAKE_COMMAND} --fresh -S ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/probe
                          -B ${folder} ${settings} ${capture})
  if(NOT failed)
    execute_process(COMMAND ${CMAKE_COMMAND} --build ${folder} --clean-first ${capture})
  endif()
  if(NOT failed)
    set(MASKWISE_PROBED "${settings}" CACHE INTERNAL "The settings with which CUDA last worked")
    return()
  endif()
  message(STATUS "maskwise: the CUDA probe failed:\n${log}")
  # A compiler's first complaint, or else CMake's.
  if(log MATCHES "(nvcc fatal *:|[ :]error[ :#-]+)[^\n]*")
    set(log "${CMAKE_MATCH_0}")
  elseif(log MATCHES "CMake Error[^\n]*\n(( +[^\n]+\n+)+)")
    set(log "${CMAKE_MATCH_1}")
  endif()
  string(REGEX REPLACE "[ \t\r\n]+" " " log "${log}")
  string(SUBSTRING "${log}" 0 400 log)
  string(STRIP "${log}" log)
  set(${result} "${nvcc} can't be used (${log})" PARENT_SCOPE)
endfunction()

string(TOUPPER "${MASKWISE_CUDA}" cuda_wish)
if(NOT cuda_wish)
  set(maskwise_cuda_obstacle "MASKWISE_CUDA was OFF")
  return()
endif()

# CMake reads CUDACXX itself, with any flags in it.
if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  unset(CMAKE_CUDA_COMPILER CACHE)
  find_program(CMAKE_CUDA_COMPILER nvcc NO_CMAKE_SYSTEM_PATH PATHS ENV CUDA_HOME ENV CUDA_PATH
               PATH_SUFFIXES bin)
  set(found_nvcc ${CMAKE_CUDA_COMPILER})
endif()
set(nvcc "$ENV{CUDACXX}")
if(CMAKE_CUDA_COMPILER)
  set(nvcc ${CMAKE_CUDA_COMPILER})
endif()

if("${CMAKE_CUDA_ARCHITECTURES}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
# Code for sm_80 also runs on sm_86 and sm_89. Later GPUs compile sm_90's PTX when they load it.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^(all|all-major)?$")
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
# A list that is meant for all of an environment's packages may begin with GPUs that we don't serve.
set(served_gpus ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER served_gpus EXCLUDE REGEX "^[1-7][0-9](-.*)?$")

if(NOT nvcc)
  set(maskwise_cuda_obstacle "no nvcc was found on the PATH, or by CUDACXX or CUDA_HOME")
elseif(NOT served_gpus)
  set(maskwise_cuda_obstacle "CUDAARCHS named only GPUs older than sm_80")
else()
  set(CMAKE_CUDA_ARCHITECTURES ${served_gpus})
  probe_cuda(maskwise_cuda_obstacle)
endif()

if(maskwise_cuda_obstacle AND CMAKE_CUDA_COMPILER STREQUAL found_nvcc)
  unset(CMAKE_CUDA_COMPILER CACHE) # The next run looks again.
endif()
if(maskwise_cuda_obstacle AND NOT cuda_wish STREQUAL "AUTO")
  message(FATAL_ERROR "maskwise: MASKWISE_CUDA is ${MASKWISE_CUDA}, but ${maskwise_cuda_obstacle}. "
                      "With MASKWISE_CUDA=OFF, it builds for the CPU only.")
elseif(maskwise_cuda_obstacle)
  set(level STATUS)
  if(nvcc)
    set(level WARNING)
  endif()
  message(${level} "maskwise: building for the CPU only, because ${maskwise_cuda_obstacle}.")
  return()
endif()
# A later run of CMake may have another environment.
set(CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CACHE STRING "The GPUs to compile for")
include(${CMAKE_CURRENT_LIST_DIR}/language.cmake)

function(use_cuda target)
  compile_as_cuda(${target})
  string(REPLACE native "${CMAKE_CUDA_ARCHITECTURES_NATIVE}" numbers "${CMAKE_CUDA_ARCHITECTURES}")
  string(REGEX REPLACE "-real|-virtual" "" numbers "${numbers}")
  list(JOIN numbers " " numbers)
  set_source_files_properties(base/gpu/driver.cpp PROPERTIES COMPILE_DEFINITIONS
                                                             MASKWISE_CUDA_ARCHITECTURES="${numbers}")
  if(MASKWISE_TESTS)
    set_source_files_properties(
      cuda/kernels/tensor_backward.cu cuda/kernels/tensor_forward.cu
      PROPERTIES COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warning-as-error")
  endif()
endfunction()
