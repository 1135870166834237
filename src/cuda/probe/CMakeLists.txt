# A project that builds only if this machine's CUDA toolkit can build maskwise.
cmake_minimum_required(VERSION 3.25)
project(probe LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
include(../language.cmake)
add_executable(probe probe.cu)
target_include_directories(probe PRIVATE ../.. ../../../include)
compile_as_cuda(probe)
