# Run these on an idle machine, as root, since they make network namespaces.
BENCH = PYTHONPATH=tests:examples python benchmarks

.PHONY: bench bench-overheads

# A step beside DDP's on every link, then a real run. One model: make bench ARGS="--only ResNet-50"
bench: build tools
	$(BENCH)/step.py $(ARGS)
	$(BENCH)/time_to_loss.py

bench-overheads: build
	$(BENCH)/overheads.py $(ARGS)
