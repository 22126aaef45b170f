# Builds fusedcomm._cuda if there is an nvcc. It is built apart, while this project is configured,
# so that an nvcc that is too old or rejects the host compiler costs the kernels and not the install.
option(FUSEDCOMM_CUDA "Build the CUDA kernels if nvcc is found" ON)
find_program(FUSEDCOMM_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda
  PATH_SUFFIXES bin)
if(NOT FUSEDCOMM_CUDA OR NOT FUSEDCOMM_NVCC)
  message(STATUS "Building without the CUDA kernels")
  return()
endif()

set(cuda_build ${CMAKE_BINARY_DIR}/cuda)
execute_process(
  COMMAND ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR} -B ${cuda_build} -G ${CMAKE_GENERATOR}
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_CUDA_COMPILER=${FUSEDCOMM_NVCC}
    -DPython_EXECUTABLE=${Python_EXECUTABLE} -Dnanobind_DIR=${nanobind_DIR}
    -DFUSEDCOMM_WERROR=${FUSEDCOMM_WERROR}
  RESULT_VARIABLE cuda_failed OUTPUT_VARIABLE cuda_log ERROR_VARIABLE cuda_log)
if(NOT cuda_failed)
  execute_process(COMMAND ${CMAKE_COMMAND} --build ${cuda_build}
    RESULT_VARIABLE cuda_failed OUTPUT_VARIABLE cuda_log ERROR_VARIABLE cuda_log)
endif()

if(NOT cuda_failed)
  file(GLOB cuda_module ${cuda_build}/_cuda*.so)
  install(PROGRAMS ${cuda_module} DESTINATION fusedcomm)
elseif(FUSEDCOMM_WERROR)
  message(FATAL_ERROR "${FUSEDCOMM_NVCC} could not build the CUDA kernels:\n${cuda_log}")
else()
  message(WARNING "${FUSEDCOMM_NVCC} could not build the CUDA kernels, so torch operations will "
    "take their place:\n${cuda_log}")
endif()
