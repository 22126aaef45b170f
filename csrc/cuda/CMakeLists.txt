# fusedcomm._cuda, as a project of its own: optional.cmake builds it, and survives its failure.
cmake_minimum_required(VERSION 3.18...3.31)
project(fusedcomm_cuda LANGUAGES CXX CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
  message(FATAL_ERROR "Kernel arguments above 4 KiB need CUDA 12.1 or later.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_cuda NB_SUPPRESS_WARNINGS NOMINSIZE ${FUSEDCOMM_ABI}
  module.cpp ipc.cpp adasum.cu convert.cu reduce.cu ../kernels/types.cpp)
target_include_directories(_cuda PRIVATE ..)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# torch has a CUDA runtime of its own, and neither may see the other's symbols.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
# As on the CPU, a multiplication and an addition are fused only where the source says so.
set(device_options -std=c++20 --fmad=false -Xcompiler=-Wall,-Wextra
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
set(host_options -Wall -Wextra -Wshadow)
if(FUSEDCOMM_WERROR)
  list(APPEND device_options -Werror=all-warnings -Xptxas=--warning-as-error)
  list(APPEND host_options -Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND host_options -Wno-restrict)
endif()
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${device_options}>" "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>")
