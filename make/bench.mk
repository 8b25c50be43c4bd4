# Benchmarks and long checks. Run those that time on an idle machine, as root, since they make
# network namespaces. ARGS=--quick tries one in its smallest form, and ARGS=--help lists its flags.
BENCH := python -m benchmarks

.PHONY: bench bench-race bench-heats bench-sites bench-search bench-step bench-transports \
  bench-step-cost bench-hosts bench-schedules \
  bench-frameworks bench-overheads bench-kernels quality quality-rules quality-schedules \
  plot-schedules bad-voters recovery stress stress-loops check-frameworks examples finetune

$(VENV)/.requirements-bench: | $(VENV)/.requirements-dev

bench: bench-race bench-sites
	$(BENCH) step $(ARGS)
	$(BENCH) hosts step $(ARGS)

bench-race: build tools $(VENV)/.requirements-bench
	$(BENCH) race times $(ARGS)

bench-heats: build tools $(VENV)/.requirements-bench
	$(BENCH) race heats $(ARGS)

# All three races, or some: make bench-sites ARGS="--races unequal"
bench-sites: build tools minio $(VENV)/.requirements-bench
	$(BENCH) sites times $(ARGS)

bench-search: build tools $(VENV)/.requirements-bench
	$(BENCH) race search $(ARGS)
	$(BENCH) sites search $(ARGS)

bench-step: build tools
	$(BENCH) step ddp $(ARGS)

bench-step-cost: build tools
	$(BENCH) step votes local $(ARGS)

bench-transports: build tools
	$(BENCH) step transports $(ARGS)

bench-schedules: build tools
	$(BENCH) schedules slow-link slow-rank $(ARGS)

# All parts, or some: make bench-hosts ARGS=memory
bench-hosts bench-frameworks bench-overheads: bench-%: build tools
	$(BENCH) $* $(ARGS)

bench-kernels: build
	$(BENCH) kernel-speed $(ARGS)

quality: build tools
	$(BENCH) quality recipes $(ARGS)

quality-rules: build tools
	$(BENCH) quality rules $(ARGS)

quality-schedules: build tools
	$(BENCH) schedules loss $(ARGS)

plot-schedules: build tools
	$(BENCH) schedules plot $(ARGS)

bad-voters recovery: build tools
	$(BENCH) $@ $(ARGS)

# Needs about 12 GB of memory. ARGS=--short is the form that `make test` runs.
stress: build stress-loops
	horosignrun -np 3 python benchmarks/stress.py $(ARGS)

stress-loops: build tools
	LOOPS=500 SEED=$(SEED) pytest -q tests/training/test_random_loops.py -k np2

check-frameworks: build tools
	HOROSIGN_TEST_EVERY_LAUNCHER=1 pytest -m "" tests/frameworks/test_launchers.py $(ARGS)

# Each example at full length, but for the one that downloads a model.
examples: demo
	horosignrun -np 4 python examples/fashion_mnist.py
	horosignrun -np 2 python examples/custom_rule.py
	horosignrun -np 2 python examples/gan.py
	torchrun --nproc-per-node 2 examples/sharded.py
	horosignrun -np 7 python examples/byzantine.py --faults invert invert invert

finetune: build tools
	horosignrun -np 2 python examples/finetune.py --optimizer signadamw $(ARGS)
	horosignrun -np 2 python examples/finetune.py --optimizer adamw $(ARGS)
	horosignrun -np 2 python examples/finetune.py --optimizer adamw --local 8 $(ARGS)
