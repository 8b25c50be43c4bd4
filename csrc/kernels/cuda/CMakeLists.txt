# The module horosign._cuda. HOROSIGN_CUDA=1 demands it, 0 skips it, and by default it is built
# if there is an nvcc that works. Under pip, build_backend/horosign_nvcc.py demands it wherever
# there is a driver, and names the compiler in CUDACXX.
if(NOT DEFINED HOROSIGN_CUDA)
  set(HOROSIGN_CUDA "$ENV{HOROSIGN_CUDA}")
endif()
if(NOT HOROSIGN_CUDA MATCHES "^[01]?$")
  message(FATAL_ERROR "HOROSIGN_CUDA is '${HOROSIGN_CUDA}'; set it to 1 to demand the CUDA "
                      "kernels or to 0 to skip them, or leave it unset")
elseif(HOROSIGN_CUDA STREQUAL "0")
  return()
endif()

macro(do_without_cuda level reason)
  if(HOROSIGN_CUDA STREQUAL "1")
    message(FATAL_ERROR "horosign cannot build its CUDA kernels: ${reason}\n"
                        "To install it for the CPU alone, set HOROSIGN_CUDA=0.")
  endif()
  message(${level} "horosign is built without its CUDA kernels: ${reason}")
  return()
endmacro()

if(CMAKE_CUDA_COMPILER)
  set(nvcc_name "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc_name "$ENV{CUDACXX}")
else()
  set(nvcc_name nvcc)
endif()
find_program(HOROSIGN_NVCC "${nvcc_name}" HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin)
if(NOT HOROSIGN_NVCC)
  do_without_cuda(STATUS "there is no ${nvcc_name}. Name one in CUDACXX, or install with pip \
and HOROSIGN_CUDA=1, which fetches one if CUDACXX is unset.")
endif()

# NVIDIA's wheels keep the runtime in lib, though their nvcc tells the linker to look in lib64.
get_filename_component(toolkit "${HOROSIGN_NVCC}/../.." ABSOLUTE)
if(EXISTS "${toolkit}/lib/libcudart_static.a" AND NOT EXISTS "${toolkit}/lib64")
  set(runtime_folder "${toolkit}/lib")
  # The programs that try the compiler, here and in enable_language, are linked by nvcc.
  string(JOIN ":" search_path "${runtime_folder}" $ENV{LIBRARY_PATH})
  set(ENV{LIBRARY_PATH} "${search_path}")
endif()

# enable_language cannot be asked whether it would fail, so try the compiler first.
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")
elseif(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()
if(NOT HOROSIGN_NVCC_WORKS)
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/probe.cu"
       "#include <cmath>\n#include <memory>\n"
       "static_assert(CUDART_VERSION >= 11080, \"horosign needs CUDA 11.8 or later\");\n"
       "__global__ void probe() {}\nint main() {}\n")
  execute_process(
    COMMAND "${HOROSIGN_NVCC}" -std=c++17 -ccbin "${CMAKE_CUDA_HOST_COMPILER}" probe.cu -o probe
    WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}"
    RESULT_VARIABLE failed OUTPUT_VARIABLE answer ERROR_VARIABLE answer)
  if(failed)
    # A macro reads its arguments as code once more, so the compiler's text goes in by name.
    do_without_cuda(WARNING "${HOROSIGN_NVCC} cannot compile with ${CMAKE_CUDA_HOST_COMPILER}. \
Name a compiler that it supports in CUDAHOSTCXX. It said:\n\${answer}")
  endif()
  set(HOROSIGN_NVCC_WORKS TRUE CACHE INTERNAL "")
endif()
set(CMAKE_CUDA_COMPILER "${HOROSIGN_NVCC}")
enable_language(CUDA)

# Machine code for the first of each major family serves the whole family, and PTX serves GPUs that
# are newer than the compiler. The kernels use nothing newer than sm_75, so one PTX feeds them all.
execute_process(COMMAND "${HOROSIGN_NVCC}" --list-gpu-code OUTPUT_VARIABLE known
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "sm_[0-9]+" known "${known}")
list(FILTER known INCLUDE REGEX "^sm_(75|[89]0|[1-9][0-9]0)$")
list(REMOVE_DUPLICATES known)
list(SORT known COMPARE NATURAL)
list(JOIN known "," architectures)
string(APPEND architectures ",compute_75")

add_library(horosign_cuda STATIC kernels.cu gpu.cpp)
set_target_properties(horosign_cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 17
                      CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY None)
set(nvcc_flags --gpu-architecture=compute_75 --gpu-code=${architectures} --threads=0
    --fmad=false --ftz=false --prec-div=true --prec-sqrt=true --expt-relaxed-constexpr)
target_compile_options(horosign_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
target_compile_definitions(horosign_cuda INTERFACE "HOROSIGN_ARCHITECTURES=\"${architectures}\"")
target_include_directories(horosign_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Named in full, so that it also reaches programs in folders where CUDA is not enabled.
# Another toolkit's runtime on CMAKE_PREFIX_PATH must not be taken for this compiler's.
find_library(HOROSIGN_CUDART cudart_static HINTS ${runtime_folder}
             ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH REQUIRED)
target_link_libraries(horosign_cuda PUBLIC horosign_kernels ${HOROSIGN_CUDART} ${CMAKE_DL_LIBS}
                      rt pthread)

if(COMMAND pybind11_add_module)
  pybind11_add_module(_cuda NO_EXTRAS module.cpp)
  set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(_cuda PRIVATE horosign_cuda)
  # The runtime inside this module must neither stand in for torch's nor be replaced by it.
  target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
  install(TARGETS _cuda DESTINATION horosign)
endif()
