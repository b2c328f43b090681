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

# No fused multiply-add: results must not depend on the kernel. MSVC is also set for clang-cl.
if(NOT MSVC)
  add_compile_options(-Wall -Wextra -Wpedantic -ffp-contract=off)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_compile_options(/W4 /clang:-ffp-contract=off)
else()
  add_compile_options(/fp:precise)
endif()
if(MSVC)
  add_compile_options(/bigobj /permissive- /utf-8)
endif()
if(WIN32)
  add_compile_definitions(NOMINMAX)
endif()
if(FASTCOLLATE_SANITIZE)
  add_compile_options(-fsanitize=${FASTCOLLATE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=${FASTCOLLATE_SANITIZE})
endif()

set(kernel_dir csrc/core/kernels)
add_library(kernels OBJECT ${kernel_dir}/portable.cpp)
target_include_directories(kernels PRIVATE csrc)

include(CheckCXXSymbolExists)
if(MSVC)
  check_cxx_symbol_exists(_M_X64 "" FASTCOLLATE_X86)
  set(avx2_options /arch:AVX2)
  set(avx512_options /arch:AVX512)
else()
  check_cxx_symbol_exists(__x86_64__ "" FASTCOLLATE_X86)
  set(avx2_options -mavx2 -mf16c)
  set(avx512_options -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
if(FASTCOLLATE_X86)
  target_sources(kernels PRIVATE ${kernel_dir}/avx2.cpp ${kernel_dir}/avx512.cpp
                 ${kernel_dir}/cpu_x86.cpp)
  set_property(SOURCE ${kernel_dir}/avx2.cpp PROPERTY COMPILE_OPTIONS ${avx2_options})
  set_property(SOURCE ${kernel_dir}/avx512.cpp PROPERTY COMPILE_OPTIONS ${avx512_options})
  set_property(SOURCE ${kernel_dir}/dispatch.cpp PROPERTY COMPILE_DEFINITIONS
               FASTCOLLATE_X86_KERNELS)
endif()

# MSVC does not define this, and has no inline assembly for the streaming copy.
check_cxx_symbol_exists(__aarch64__ "" FASTCOLLATE_AARCH64)
if(FASTCOLLATE_AARCH64)
  target_sources(kernels PRIVATE ${kernel_dir}/neon.cpp)
  set_property(SOURCE ${kernel_dir}/dispatch.cpp PROPERTY COMPILE_DEFINITIONS
               FASTCOLLATE_NEON_KERNELS)
endif()

find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS csrc/core/platform/*.cpp csrc/core/memory/*.cpp
     csrc/core/copy/*.cpp csrc/core/image/*.cpp csrc/core/image/ops/*.cpp)
add_library(core STATIC ${core_sources} ${kernel_dir}/dispatch.cpp $<TARGET_OBJECTS:kernels>)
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

if(FASTCOLLATE_PYTHON)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  pybind11_add_module(_core ${binding_sources})
  target_link_libraries(_core PRIVATE core)
  # A libjpeg-turbo outside the system's folders must also be found at import.
  set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _core DESTINATION fastcollate)
endif()

if(FASTCOLLATE_CORE_TESTS)
  find_package(doctest CONFIG REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/core/*.cpp)
  add_executable(core_tests ${test_sources})
  target_link_libraries(core_tests PRIVATE core doctest::doctest)
endif()
