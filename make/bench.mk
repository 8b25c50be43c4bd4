# Run these on an idle machine, as root, since they make network namespaces.
BENCH = PYTHONPATH=tests:examples python benchmarks

.PHONY: bench bench-transports bench-overheads bench-hosts

# A step beside DDP's on every link, then a real run. One model: make bench ARGS="--only ResNet-50"
bench: build tools
	$(BENCH)/step.py $(ARGS)
	$(BENCH)/transports.py
	$(BENCH)/host_voters.py step
	$(BENCH)/time_to_loss.py

# Only ZeroMQ beside MPI and gloo, at 1 Gbit/s. Other links: ARGS="--mbit 100 10000"
bench-transports: build
	$(BENCH)/transports.py $(ARGS)

# Hosts as voters. One part: ARGS=memory
bench-hosts: build
	$(BENCH)/host_voters.py $(or $(ARGS),step memory loss)

bench-overheads: build
	$(BENCH)/overheads.py $(ARGS)
