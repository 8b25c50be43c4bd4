# Everything below the bindings. It needs no Python, so the C++ tests build it on its own.
add_subdirectory(kernels)
