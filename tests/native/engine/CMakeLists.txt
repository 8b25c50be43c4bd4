# The engine with test doubles for MPI, CUDA and NCCL, for tests/native/test_native_engine.py.
cmake_minimum_required(VERSION 3.20)
project(engine_tests LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../../csrc)
include_directories(${csrc})
add_compile_options(-Wall -Wextra -g1 -ffp-contract=off)

# The kernels have tests of their own and compile slowly, so they are not instrumented.
set(KERNELS horosign_kernels CACHE STRING "A libhorosign_kernels.a that is already built")
add_subdirectory(${csrc}/kernels kernels EXCLUDE_FROM_ALL)

file(GLOB engine CONFIGURE_DEPENDS
     ${csrc}/transport/*.cpp ${csrc}/collectives/*.cpp ${csrc}/engine/*.cpp)
file(GLOB tests CONFIGURE_DEPENDS test_*.cpp fake_*.cpp)
list(APPEND tests check.cpp job.cpp loopback.cpp task.cpp fuzz_decoder.cpp)
foreach(group engine tests)
  set_source_files_properties(${${group}} PROPERTIES UNITY_GROUP ${group})
endforeach()

# Compiling takes longer than the tests do, so it is unoptimized and in two pieces.
function(add_tests name)
  add_executable(${name} ${engine} ${tests})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP ENABLE_EXPORTS ON)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE ${KERNELS} Threads::Threads ${CMAKE_DL_LIBS})
endfunction()

add_tests(address -fsanitize=address,undefined -fno-sanitize-recover=all)
add_tests(thread -fsanitize=thread)

if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  set(fuzzing -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  add_executable(fuzzer EXCLUDE_FROM_ALL fuzz_decoder.cpp ${csrc}/engine/wire.cpp)
  target_compile_options(fuzzer PRIVATE -O1 ${fuzzing})
  target_link_options(fuzzer PRIVATE ${fuzzing})
endif()
