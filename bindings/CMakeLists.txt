find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# From Python 3.12 on, one module serves all versions.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS encoder.cpp leaves.cpp module.cpp
                    pairs.cpp partition.cpp)
target_link_libraries(_core PRIVATE maskwise::maskwise)

# JAX support needs only jaxlib's headers. Importing jaxlib to find them would load XLA.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('jaxlib').origin)"
  OUTPUT_VARIABLE jaxlib_init
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(jaxlib_init)
  file(TO_CMAKE_PATH "${jaxlib_init}" jaxlib_init)
  cmake_path(GET jaxlib_init PARENT_PATH jaxlib)
  target_sources(_core PRIVATE xla.cpp xla_mask.cpp)
  target_include_directories(_core SYSTEM PRIVATE ${jaxlib}/include)
  target_compile_definitions(_core PRIVATE MASKWISE_XLA)
else()
  message(STATUS "jaxlib is not installed, so this build has no JAX support")
endif()

install(TARGETS _core LIBRARY DESTINATION maskwise COMPONENT python)

# The same module with an emulated GPU, which `pytest --gpu=FILE` loads in its place.
if(TARGET maskwise_emulated)
  nanobind_add_module(_emulated_core STABLE_ABI NB_SUPPRESS_WARNINGS $<TARGET_OBJECTS:_core>)
  set_target_properties(_emulated_core PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY emulated)
  target_link_libraries(_emulated_core PRIVATE maskwise_emulated)
endif()
