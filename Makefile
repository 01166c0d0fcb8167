PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-install lint bench

# Compiling matters where Python may not write bytecode itself: a b* command would compile its source at every start.
install: $(INSTALLED)
	@"$(VENV)/bin/python" -m compileall -q src

$(INSTALLED): pyproject.toml constraints.txt hatch_build.py src/xce/client/command.py
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("XCE needs Python 3.11 or later: try make PYTHON=python3.12")'
	test -x "$(VENV)/bin/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(VENV)/bin/python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch "$@"

export PATH := $(BIN):$(PATH)

demo: install
	@examples/demo.sh

test: install
	$(VENV)/bin/pytest -n 2

test-install: install
	$(VENV)/bin/pytest -m install tests/daemon/test_install.py

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: install
	$(VENV)/bin/python benchmarks/single_machine.py
