# A second environment, in which horosign runs on MPICH. The two MPI wheels cannot share one.
# It holds only MPICH and mpi4py, and borrows torch, pytest and horosign from the first.
MPICH_VENV := .venv-mpich
PURELIB := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: mpich
mpich test test-long: $(MPICH_VENV)/.installed

$(MPICH_VENV)/.installed: make/mpich.mk | $(VENV)/pyvenv.cfg
	rm -rf $(MPICH_VENV)
	"$(BIN)/python" -m venv --without-pip $(MPICH_VENV)
	"$(BIN)/pip" --python $(MPICH_VENV)/bin/python install --quiet mpich mpi4py
	"$(BIN)/python" $(PURELIB) | sed 's/.*/import site; site.addsitedir("&")/' \
	  > "$$($(MPICH_VENV)/bin/python $(PURELIB))/zz_borrowed.pth"
	printf '#!/bin/sh\nexec "$$(dirname "$$0")/python" -m horosignrun "$$@"\n' > $(MPICH_VENV)/bin/horosignrun
	chmod +x $(MPICH_VENV)/bin/horosignrun
	@touch $@
