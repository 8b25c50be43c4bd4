.PHONY: check-install check-torchrun

# The Makefile builds without pip's isolation, so pip fetches no nvcc for it. Where the backend
# asks for NVIDIA's wheels they go into a folder of their own, apart from those that torch pins.
NVCC_WHEELS := build/nvcc
$(VENV)/.installed wheel: | $(NVCC_WHEELS)/.fetched
$(VENV)/.installed wheel: private export PYTHONPATH := \
  $(CURDIR)/$(NVCC_WHEELS)$(if $(PYTHONPATH),:$(PYTHONPATH))

$(NVCC_WHEELS)/.fetched: build_backend/horosign_nvcc.py | $(VENV)/.requirements-dev
	@mkdir -p $(@D)
	@wheels=$$("$(BIN)/python" $<) && \
	  { [ -z "$$wheels" ] || "$(BIN)/pip" install --quiet --upgrade --target $(@D) $$wheels; }
	@touch $@

# Installs as a user would, outside the checkout. WAYS="git nvcc" names some of the three ways.
check-install: wheel
	tests/install/install.sh "$(PYTHON)" $$(ls -t "$(CURDIR)"/dist/horosign-*.whl | head -n 1) "$(WAYS)"

NO_MPI := $(CURDIR)/build/no-mpi

# Restarts and two hosts under torchrun, from the wheel, in an environment with no MPI. Needs root.
check-torchrun: build tools wheel
	$(PYTHON) -m venv --clear "$(NO_MPI)"
	"$(NO_MPI)/bin/pip" install --quiet "$$(ls -t dist/horosign-*.whl | head -n 1)[examples]" \
	  $$(grep '^torch==' requirements-dev.txt)
	HOROSIGN_TEST_PYTHON="$(NO_MPI)/bin/python" pytest -m "" -rP tests/job/long_checks.py \
	  tests/job/test_torchrun.py $(ARGS)
