.PHONY: bench-kernels

# Each kernel beside a plain copy. On a GPU: make bench-kernels ARGS="--device cuda"
bench-kernels: build
	python benchmarks/kernel_speed.py $(ARGS)
