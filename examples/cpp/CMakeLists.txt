# A separate project that uses an installed maskwise.
cmake_minimum_required(VERSION 3.25)
project(packed_rows LANGUAGES CXX)

find_package(maskwise REQUIRED)
add_executable(packed_rows packed_rows.cpp)
target_link_libraries(packed_rows PRIVATE maskwise::maskwise)
