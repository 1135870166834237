# The C++ tests: GoogleTest programs, the manual's example, and a check of the kernel objects.
set(MASKWISE_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to build it for another platform")
if(MASKWISE_GTEST_SOURCE)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${MASKWISE_GTEST_SOURCE} googletest SYSTEM)
  set(GTest_FOUND ON)
else()
  find_package(GTest)
endif()
if(NOT GTest_FOUND)
  message(FATAL_ERROR "The C++ tests need GoogleTest. Install libgtest-dev (Debian, Ubuntu), "
                      "gtest-devel (Fedora), googletest (Homebrew) or gtest (conda-forge).")
endif()
find_package(Threads REQUIRED)
add_compile_options($<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-Wall$<SEMICOLON>-Wextra>)

add_library(
  test_support STATIC
  support/array.cpp
  support/call.cpp
  support/encoder_call.cpp
  support/mask_spec.cpp
  support/random_calls.cpp
  support/random_masks.cpp
  support/reference.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC Threads::Threads
                      $<IF:$<TARGET_EXISTS:maskwise_emulated>,maskwise_emulated,maskwise>)

# Optimising GoogleTest's macros takes far longer than running them.
function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support GTest::gtest_main)
  target_compile_options(${name} PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)
endfunction()

add_test_program(interface_tests edge_rules_test.cpp encoder_test.cpp errors_test.cpp masks_test.cpp
                 partition_test.cpp plan_test.cpp properties_test.cpp runtime_test.cpp)
if(TARGET maskwise_emulated)
  target_sources(interface_tests PRIVATE emulator_test.cpp gpu_check_test.cpp gpu_kernels_test.cpp
                                         gpu_runtime_test.cpp)
endif()
set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME interface_${shard} COMMAND interface_tests --gtest_brief=1)
  set_tests_properties(
    interface_${shard} PROPERTIES ENVIRONMENT
                                  "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()

add_test_program(
  internal_tests internals/dropout_test.cpp internals/dtype_test.cpp internals/int8_test.cpp
  internals/key_sets_test.cpp internals/parallel_test.cpp internals/planner_test.cpp internals/span_algebra_test.cpp)
target_include_directories(internal_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
add_test(NAME internals COMMAND internal_tests --gtest_brief=1)

# The manual's first C++ block is a program, and its first text block is what that prints.
set(manual ${PROJECT_SOURCE_DIR}/docs/cpp.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${manual})
file(READ ${manual} page)
string(REGEX MATCH "```cpp\n([^`]+)```[^`]+```text\n([^`]+)```" blocks "${page}")
if(NOT blocks)
  message(FATAL_ERROR "${manual} has no example followed by its output.")
endif()
set(program "${CMAKE_MATCH_1}")
set(printed "${CMAKE_MATCH_2}")
file(CONFIGURE OUTPUT manual_example.cpp CONTENT "@program@" @ONLY)
add_executable(manual_example ${CMAKE_CURRENT_BINARY_DIR}/manual_example.cpp)
target_link_libraries(manual_example PRIVATE maskwise::maskwise)
add_test(NAME manual_example COMMAND manual_example)
string(REPLACE "\n" "\r?\n" printed "${printed}")
set_tests_properties(manual_example PROPERTIES PASS_REGULAR_EXPRESSION "^${printed}$")

# A debug build inlines nothing, and leans on the order in which the objects are linked.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT MASKWISE_SANITIZE)
  foreach(set avx2 avx512 avx2_dots avx512_dots bf16)
    string(REGEX MATCH "avx[0-9]+" namespace "${set} avx512")
    if(TARGET maskwise_${set})
      add_test(NAME weak_symbols_${set} COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/check_weak_symbols.sh
                                                ${namespace} $<TARGET_OBJECTS:maskwise_${set}>)
    endif()
  endforeach()
endif()
