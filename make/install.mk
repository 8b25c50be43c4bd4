.PHONY: check-install

# Installs as a user would, outside the checkout. The older torch is a download of several GB.
check-install: wheel
	tests/install.sh "$(PYTHON)" $$(ls -t "$(CURDIR)"/dist/horosign-*.whl | head -n 1)
