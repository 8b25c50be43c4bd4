# Run these on an idle machine, as root, since they make network namespaces.
BENCH = PYTHONPATH=tests:examples python benchmarks

.PHONY: bench bench-race bench-search bench-step bench-transports bench-overheads bench-hosts

bench: build tools $(VENV)/.requirements-bench
	$(BENCH)/time_to_loss.py
	$(BENCH)/step.py $(ARGS)
	$(BENCH)/transports.py
	$(BENCH)/host_voters.py step

# Only the seconds to a loss, with the steps that benchmarks/race_runs.jsonl holds.
bench-race: build tools $(VENV)/.requirements-bench
	$(BENCH)/time_to_loss.py

# Finds those steps. It goes on from that file; delete it to start afresh.
bench-search: build $(VENV)/.requirements-bench
	$(BENCH)/race_search.py

# Only a step beside DDP's. Other shapes: ARGS='--only "GPT-2 small"'
bench-step: build tools
	$(BENCH)/step.py $(ARGS)

$(VENV)/.requirements-bench: | $(VENV)/.requirements-dev

# Only ZeroMQ beside MPI and gloo, at 1 Gbit/s. Other links: ARGS="--mbit 100 10000"
bench-transports: build
	$(BENCH)/transports.py $(ARGS)

# Hosts as voters. One part: ARGS=memory
bench-hosts: build
	$(BENCH)/host_voters.py $(or $(ARGS),step memory loss)

bench-overheads: build
	$(BENCH)/overheads.py $(ARGS)
