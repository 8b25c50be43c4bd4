# hs.Swarm. See docs/reference/swarm.md.
MINIO := build/minio/bin/minio

.PHONY: demo-swarm soak-swarm check-swarm bench-swarm minio

demo-swarm: build $(VENV)/.requirements-test
	python examples/swarm_demo.py $(ARGS)

# At least 200 faults. Other faults: SEED=2
soak-swarm: build tools minio
	SEED=$(SEED) pytest -m long -rP tests/swarm/test_hosts.py $(ARGS)

# The guide and examples/swarm_lora.py, on test hosts. It downloads distilgpt2.
check-swarm: build tools minio
	pytest -m long -rP tests/examples/test_swarm_lora.py $(ARGS)

bench-swarm: build tools minio
	$(BENCH) swarm $(ARGS)

# The S3 server of the tests, which skip without it.
minio: $(MINIO)

$(MINIO):
	micromamba create --quiet --yes --prefix "$(CURDIR)/build/minio" --channel conda-forge minio-server

ifneq ($(shell command -v micromamba),)
test test-long: minio
endif
