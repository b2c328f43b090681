cmake_minimum_required(VERSION 3.24...4.0)
project(fastcollate LANGUAGES CXX)

option(FASTCOLLATE_PYTHON "Build the Python extension" ON)
option(FASTCOLLATE_CORE_TESTS "Build the C++ core's tests" OFF)
option(FASTCOLLATE_JPEG "Decode JPEGs with libjpeg-turbo, if it is found" ON)
option(FASTCOLLATE_WERROR "Treat warnings as errors" OFF)
set(FASTCOLLATE_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FASTCOLLATE_WERROR})

if(NOT MSVC)
  # No fused multiply-add: results must not depend on the kernel.
  add_compile_options(-Wall -Wextra -Wpedantic -ffp-contract=off)
endif()
if(FASTCOLLATE_SANITIZE)
  add_compile_options(-fsanitize=${FASTCOLLATE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=${FASTCOLLATE_SANITIZE})
endif()

find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS csrc/core/platform/*.cpp csrc/core/memory/*.cpp
     csrc/core/copy/*.cpp csrc/core/image/*.cpp)
add_library(core STATIC ${core_sources} csrc/core/kernels/dispatch.cpp
            csrc/core/kernels/portable.cpp)
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)

if(FASTCOLLATE_JPEG)
  find_package(JPEG)
endif()
if(JPEG_FOUND)
  # Before the betas of 2.1, skipping rows had faults. IJG's library cannot skip them at all.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_LIBRARIES JPEG::JPEG)
  check_cxx_source_compiles([[
    #include <cstdio>
    #include <jpeglib.h>
    static_assert(LIBJPEG_TURBO_VERSION_NUMBER >= 2000090);
    int main() { return jpeg_skip_scanlines(nullptr, 0); }]] FASTCOLLATE_JPEG_IS_TURBO)
  unset(CMAKE_REQUIRED_LIBRARIES)
  if(FASTCOLLATE_JPEG_IS_TURBO)
    target_link_libraries(core PUBLIC JPEG::JPEG)
    target_compile_definitions(core PUBLIC FASTCOLLATE_JPEG)
  endif()
endif()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FASTCOLLATE_X86)
if(FASTCOLLATE_X86 AND NOT MSVC)
  target_sources(core PRIVATE csrc/core/kernels/avx2.cpp csrc/core/kernels/avx512.cpp
                 csrc/core/kernels/cpu_x86.cpp)
  target_compile_definitions(core PRIVATE FASTCOLLATE_X86_KERNELS)
  set_source_files_properties(csrc/core/kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(csrc/core/kernels/avx512.cpp PROPERTIES COMPILE_OPTIONS
                              "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mf16c")
endif()

if(FASTCOLLATE_PYTHON)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  pybind11_add_module(_core ${binding_sources})
  target_link_libraries(_core PRIVATE core)
  install(TARGETS _core DESTINATION fastcollate)
endif()

if(FASTCOLLATE_CORE_TESTS)
  find_package(doctest CONFIG REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/core/*.cpp)
  add_executable(core_tests ${test_sources})
  target_link_libraries(core_tests PRIVATE core doctest::doctest)
endif()
