.PHONY: stress stress-loops recovery

# Needs about 12 GB of memory. ARGS=--short is the form that `make test` runs.
stress: build
	horosignrun -np 3 python benchmarks/stress.py $(ARGS)

stress: stress-loops
stress-loops: build tools
	LOOPS=500 SEED=$(SEED) pytest -q tests/training/test_random_loops.py -k np2

recovery: build
	python benchmarks/recovery.py $(ARGS)
