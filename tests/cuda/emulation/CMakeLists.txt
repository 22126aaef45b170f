# csrc/cuda for the CPU, twice: plain/ for any test, and sanitized/ for a process with libasan.
cmake_minimum_required(VERSION 3.18...3.31)
project(fusedcomm_emulation LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../../csrc)
file(GLOB kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++;-O1")

function(add_emulation name)
  nanobind_add_module(${name} NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN emulation
    ${kernels} ${csrc}/cuda/ipc.cpp ${csrc}/cuda/module.cpp ${csrc}/kernels/types.cpp runtime.cpp)
  target_include_directories(${name} PRIVATE . ${csrc})
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-strict-aliasing ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _cuda LIBRARY_OUTPUT_DIRECTORY ${name})
endfunction()

add_emulation(plain)
# A misaligned vector access is a fault on a device, but not on a CPU.
add_emulation(sanitized -g1 -fsanitize=address,alignment -fno-sanitize-recover=all)

# As one file, it reads the same headers once instead of a dozen times.
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
