#!/bin/sh
# `make build` runs nvcc through this. It keeps the PTX and what ptxas says, for test_cuda_build.py.
"$@" --keep --ptxas-options=-v 2>ptxas.log || { cat ptxas.log; exit 1; }
