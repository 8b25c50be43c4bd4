add_library(horosign_kernels INTERFACE)
target_include_directories(horosign_kernels INTERFACE ..)
