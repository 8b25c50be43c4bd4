.PHONY: check-install check-torchrun

# Installs as a user would, outside the checkout. The older torch is a download of several GB.
check-install: wheel
	tests/install.sh "$(PYTHON)" $$(ls -t "$(CURDIR)"/dist/horosign-*.whl | head -n 1)

NO_MPI := $(CURDIR)/build/no-mpi

# Restarts and two hosts under torchrun, from the wheel, in an environment with no MPI. Needs root.
check-torchrun: build tools wheel
	$(PYTHON) -m venv --clear "$(NO_MPI)"
	"$(NO_MPI)/bin/pip" install --quiet "$$(ls -t dist/horosign-*.whl | head -n 1)[examples]" \
	  $$(grep '^torch==' requirements-dev.txt)
	HOROSIGN_TEST_PYTHON="$(NO_MPI)/bin/python" pytest -rP tests/without_mpi/long_checks.py $(ARGS)
