.PHONY: stress recovery

# Needs about 12 GB of memory. ARGS=--short is the form that `make test` runs.
stress: build
	horosignrun -np 3 python benchmarks/stress.py $(ARGS)

recovery: build
	python benchmarks/recovery.py $(ARGS)
