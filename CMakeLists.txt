cmake_minimum_required(VERSION 3.18...3.31)

if(NOT CMAKE_HOST_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "fusedcomm runs only on Linux, and this is ${CMAKE_HOST_SYSTEM_NAME}.")
endif()
project(fusedcomm LANGUAGES NONE)
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "fusedcomm needs a C++20 compiler, and found none. Install g++ or clang++.")
endif()
enable_language(CXX)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  message(FATAL_ERROR "fusedcomm runs on x86-64 and aarch64, and this is ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

option(FUSEDCOMM_WERROR "Treat warnings as errors" OFF)
option(FUSEDCOMM_PYTHON "Build the Python modules" ON)
set(FUSEDCOMM_SANITIZER "" CACHE STRING "thread, address or undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
# Without fused multiply-add, every instruction set computes the same bits.
target_compile_options(settings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -Wall -Wextra -Wshadow>
  $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${FUSEDCOMM_WERROR}>>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 sees an overlap in every "literal" + std::string.
  target_compile_options(settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
endif()

if(FUSEDCOMM_SANITIZER)
  target_compile_options(settings INTERFACE
    -O1 -g1 -fsanitize=${FUSEDCOMM_SANITIZER} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  target_link_options(settings INTERFACE -fsanitize=${FUSEDCOMM_SANITIZER})
endif()

file(GLOB core_sources CONFIGURE_DEPENDS csrc/kernels/*.cpp csrc/shm/*.cpp csrc/collectives/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "instruction_set\\.cpp$")
add_library(core STATIC ${core_sources})
target_link_libraries(core PUBLIC settings Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels/instruction_set.cpp)
  target_link_libraries(${name} PRIVATE settings)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE
    FUSEDCOMM_KERNELS=${name}_kernels FUSEDCOMM_KERNELS_NAME="${name}")
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_instruction_set(avx2 -mavx2 -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()

if(FUSEDCOMM_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  if(SKBUILD_SABI_VERSION)
    # nanobind reaches the stable ABI of Python 3.10 only with its run time in a package apart.
    set(FUSEDCOMM_ABI BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION ${SKBUILD_SABI_VERSION})
  endif()
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE ${FUSEDCOMM_ABI} ${binding_sources})
  target_link_libraries(_core PRIVATE core)
  install(TARGETS _core LIBRARY DESTINATION fusedcomm)
  include(csrc/cuda/optional.cmake)
else()
  add_executable(stress tests/stress.cpp)
  target_link_libraries(stress PRIVATE core)
endif()
