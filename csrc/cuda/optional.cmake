# Builds fusedcomm._cuda if there is an nvcc. It is built apart, while this project is configured,
# so that an nvcc that is too old or rejects the host compiler costs the kernels and not the install.
set(FUSEDCOMM_CUDA ON CACHE STRING "Build the CUDA kernels: OFF, ON if that works, or REQUIRED")
find_program(FUSEDCOMM_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda
  PATH_SUFFIXES bin)
if(FUSEDCOMM_CUDA STREQUAL "REQUIRED" AND NOT FUSEDCOMM_NVCC)
  message(FATAL_ERROR "This build must have the CUDA kernels, and found no nvcc. Put it on PATH.")
elseif(NOT FUSEDCOMM_CUDA OR NOT FUSEDCOMM_NVCC)
  message(STATUS "Building without the CUDA kernels")
  return()
endif()

if(CMAKE_CUDA_ARCHITECTURES)
  set(cards ${CMAKE_CUDA_ARCHITECTURES})
elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(cards $ENV{CUDAARCHS})
else()
  set(cards 80-real 90)  # the last also as PTX, for later cards
endif()

set(cuda_build ${CMAKE_BINARY_DIR}/cuda)
execute_process(
  COMMAND ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR} -B ${cuda_build} -G ${CMAKE_GENERATOR}
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_CUDA_COMPILER=${FUSEDCOMM_NVCC}
    -DPython_EXECUTABLE=${Python_EXECUTABLE} -Dnanobind_DIR=${nanobind_DIR}
    -DFUSEDCOMM_WERROR=${FUSEDCOMM_WERROR} "-DFUSEDCOMM_ABI=${FUSEDCOMM_ABI}"
    "-DCMAKE_CUDA_ARCHITECTURES=${cards}"
  RESULT_VARIABLE cuda_failed OUTPUT_VARIABLE cuda_log ERROR_VARIABLE cuda_log)
if(NOT cuda_failed)
  execute_process(COMMAND ${CMAKE_COMMAND} --build ${cuda_build}
    RESULT_VARIABLE cuda_failed OUTPUT_VARIABLE cuda_log ERROR_VARIABLE cuda_log)
endif()

if(NOT cuda_failed)
  file(GLOB cuda_module ${cuda_build}/_cuda*.so)
  install(PROGRAMS ${cuda_module} DESTINATION fusedcomm)
elseif(FUSEDCOMM_WERROR OR FUSEDCOMM_CUDA STREQUAL "REQUIRED")
  message(FATAL_ERROR "${FUSEDCOMM_NVCC} could not build the CUDA kernels:\n${cuda_log}")
else()
  message(WARNING "${FUSEDCOMM_NVCC} could not build the CUDA kernels, so torch operations will "
    "take their place:\n${cuda_log}")
endif()
