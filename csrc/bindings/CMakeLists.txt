pybind11_add_module(_core NO_EXTRAS module.cpp kernels.cpp operation.cpp engine.cpp mesh.cpp
                    process.cpp)
target_link_libraries(_core PRIVATE horosign_engine)
install(TARGETS _core DESTINATION horosign)
