# Builds the host side alone. Device code ships as headers, which NVRTC compiles at run time.
cmake_minimum_required(VERSION 3.26)
project(jaxops LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
                                             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

nanobind_add_module(_native STABLE_ABI FREE_THREADED NOMINSIZE
  lib/runtime/handlers.cc
  lib/runtime/kernel_cache.cc
  lib/runtime/module.cc
  lib/runtime/nvrtc.cc)
target_compile_features(_native PRIVATE cxx_std_20)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_include_directories(_native PRIVATE lib)
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION jaxops)
install(DIRECTORY lib/attention lib/kernels lib/ops DESTINATION jaxops/include)
