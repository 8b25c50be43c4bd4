add_library(horosign_kernels STATIC refusals.cpp cpu/paths.cpp cpu/portable.cpp)
target_include_directories(horosign_kernels PUBLIC ..)
target_compile_features(horosign_kernels PUBLIC cxx_std_17)

# Replicas stay bit-identical only if every path rounds after each operation. The kernels are built
# from small inline functions, so they are optimized in every build type.
set(HOROSIGN_EXACT_FLAGS -fno-fast-math -ffp-contract=off -fno-math-errno)
target_compile_options(horosign_kernels PRIVATE -O2 ${HOROSIGN_EXACT_FLAGS})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(horosign_kernels PRIVATE cpu/avx2.cpp cpu/avx512.cpp)
  target_compile_definitions(horosign_kernels PRIVATE HOROSIGN_X86)
  set_source_files_properties(cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(horosign_kernels PRIVATE cpu/neon.cpp)
  target_compile_definitions(horosign_kernels PRIVATE HOROSIGN_NEON)
endif()

# The CUDA kernels are of use only as a Python module. Their tests add the folder themselves.
if(COMMAND pybind11_add_module)
  add_subdirectory(cuda)
endif()
