# Everything below the bindings. It needs no Python, so the C++ tests build it on its own.
add_subdirectory(kernels)

find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS transport/*.cpp collectives/*.cpp engine/*.cpp)
add_library(horosign_engine STATIC ${sources})
# None of this touches elements one by one, and every installation pays for the compiler's time.
target_compile_options(horosign_engine PRIVATE $<$<CONFIG:Release>:-O2>)
set_target_properties(horosign_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
target_link_libraries(horosign_engine PUBLIC horosign_kernels Threads::Threads ${CMAKE_DL_LIBS})
