# Every target sets up what it needs in .venv. Targets of one topic live in make/*.mk.
PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)

PACKAGING := pyproject.toml $(VENV)/.requirements-dev
NATIVE = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# Many tests wait for a deadline, so three workers keep two cores busy. WORKERS=0 runs one at a time.
WORKERS ?= 3
PYTEST = pytest -n $(WORKERS) --dist loadgroup

.PHONY: build tools demo test test-long lint format wheel clean
.PRECIOUS: $(VENV)/.requirements-%

# Compiles what changed into the editable installation. The lock lets several makes run at once.
build: $(VENV)/.installed
	@flock build/lock sh -c 'cmake --build build/dev && cmake --install build/dev --prefix \
	  "$$(python -c "import sysconfig; print(sysconfig.get_path(\"platlib\"))")" >/dev/null'

tools: $(VENV)/.requirements-test $(VENV)/.requirements-frameworks

demo: build
	horosignrun -np 2 python examples/language_model.py --optimizer muon --local 16 \
	  --outer-lr 0.8 --outer-momentum 0.6

test: build tools
	$(PYTEST) $(ARGS)

# Mostly the same tests again, on more ranks and over the other transports.
test-long: build tools
	$(PYTEST) -m long $(ARGS)

lint: $(VENV)/.requirements-dev tools
	ruff check .
	ruff format --check .
	mypy
	@clang-format --dry-run --Werror $(NATIVE)

format: tools
	ruff check --fix-only .
	ruff format .
	@clang-format -i $(NATIVE)

wheel: $(VENV)/.requirements-dev
	pip wheel --no-deps --no-build-isolation -w dist .

clean:
	rm -rf build dist $(VENV)/.installed

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.requirements-%: requirements-%.txt | $(VENV)/pyvenv.cfg
	"$(BIN)/pip" install --quiet $(PIP_FLAGS) -r $<
	@touch $@

# After the pinned torch, which the frameworks would otherwise choose, and one pip at a time.
# Few of their files are ever imported, so those are compiled when they are.
$(VENV)/.requirements-frameworks: private PIP_FLAGS := --no-compile
$(VENV)/.requirements-frameworks: | $(VENV)/.requirements-test
$(VENV)/.requirements-test: | $(VENV)/.requirements-dev

$(VENV)/.installed: $(PACKAGING)
	"$(BIN)/pip" install --quiet --no-deps --no-build-isolation --config-settings=build-dir=build/dev \
	  --config-settings=cmake.define.CMAKE_CUDA_COMPILER_LAUNCHER="$(CURDIR)/tests/install/keep_ptx.sh" -e .
	@touch $@

include $(wildcard make/*.mk)
