# A program that runs kernels on request, for tests/kernels.
cmake_minimum_required(VERSION 3.20)
project(kernel_server LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

set(kernels ${CMAKE_CURRENT_SOURCE_DIR}/../../../csrc/kernels)
add_subdirectory(${kernels} kernels)
include_directories(${kernels}/..)
set(KERNELS horosign_kernels CACHE STRING "A libhorosign_kernels.a that is already built")

add_executable(serve serve.cpp cpu.cpp)
target_link_libraries(serve PRIVATE ${KERNELS})
if(CMAKE_CROSSCOMPILING)
  target_link_options(serve PRIVATE -static)
  return()
endif()

# The CUDA bodies on the host. UBSan's alignment check stands in for a GPU's misaligned access fault.
set(sanitizers -fsanitize=address,alignment,shift,signed-integer-overflow -fno-sanitize-recover=all)
add_executable(serve_grid serve.cpp grid.cpp)
target_compile_options(serve_grid PRIVATE -Og -ffp-contract=off ${sanitizers})
target_link_options(serve_grid PRIVATE ${sanitizers})
target_link_libraries(serve_grid PRIVATE ${KERNELS})

add_subdirectory(${kernels}/cuda cuda)
if(TARGET horosign_cuda)
  add_executable(serve_cuda serve.cpp cuda.cpp)
  target_link_libraries(serve_cuda PRIVATE horosign_cuda)
endif()
