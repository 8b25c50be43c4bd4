# Run the first and the last on an idle machine, as root, since they make network namespaces.
SCHEDULES = PYTHONPATH=tests:examples python benchmarks/schedules

.PHONY: bench-schedules quality-schedules plot-schedules

# Steps over a slow link, and beside a slow rank.
bench-schedules: build
	$(SCHEDULES).py $(ARGS)

# Held-out loss at each schedule's best learning rate. It goes on from build/schedules.jsonl.
quality-schedules: build tools
	$(SCHEDULES)_quality.py

# Draws docs/images/schedules.svg, at the rates that quality-schedules has found.
plot-schedules: build tools
	$(SCHEDULES)_quality.py plot
