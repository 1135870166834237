# What `cmake --install` puts in place, for `find_package(maskwise)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/maskwise)
get_target_property(libraries maskwise LINK_LIBRARIES)
set(dependencies "find_dependency(Threads)")
if(CUDA::cudart_static IN_LIST libraries)
  string(APPEND dependencies "\nfind_dependency(CUDAToolkit ${CUDAToolkit_VERSION_MAJOR})")
endif()
file(
  CONFIGURE
  OUTPUT maskwise-config.cmake
  CONTENT [[
include(CMakeFindDependencyMacro)
@dependencies@
include("${CMAKE_CURRENT_LIST_DIR}/maskwise-targets.cmake")
]]
  @ONLY)
write_basic_package_version_file(maskwise-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS maskwise EXPORT maskwise-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/maskwise TYPE INCLUDE)
install(EXPORT maskwise-targets NAMESPACE maskwise:: DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/maskwise-config.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/maskwise-config-version.cmake
        DESTINATION ${package_folder})
