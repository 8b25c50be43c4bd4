pybind11_add_module(_core NO_EXTRAS module.cpp kernels.cpp)
target_link_libraries(_core PRIVATE horosign_kernels)
install(TARGETS _core DESTINATION horosign)
