# Long runs of the classes for Trainer, Accelerate and Lightning. See docs/frameworks.md.
PARTS ?= overhead sft race

.PHONY: check-frameworks bench-frameworks

check-frameworks: build tools
	HOROSIGN_TEST_EVERY_LAUNCHER=1 pytest -m "" tests/frameworks/test_launchers.py $(ARGS)

bench-frameworks: build tools
	for part in $(PARTS); do $(BENCH)/frameworks.py $$part || exit; done
