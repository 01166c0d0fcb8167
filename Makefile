PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
CLIENTS := .venv-clients
WORKERS ?= 4
SEEDS ?= 500
FUZZ_SECONDS ?= 60
JOBS ?= 200000
COMMAND_SOURCES := hatch_build.py tools/build_commands.py src/xce/client/command.py src/xce/client/front_end.c

.PHONY: install demo test test-front-ends test-cluster test-containers test-web nats-server promtool test-install test-clients clients-environment test-vm test-faults test-crashes test-seeds fuzz soak lint bench bench-all hyperqueue

# Compiling matters where Python may not write bytecode itself: a b* command would compile its source at every start.
install: $(INSTALLED)
	@"$(VENV)/bin/python" -m compileall -q src

$(INSTALLED): pyproject.toml constraints.txt $(COMMAND_SOURCES)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("XCE needs Python 3.11 or later: try make PYTHON=python3.12")'
	test -x "$(VENV)/bin/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(VENV)/bin/python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch "$@"

export PATH := $(BIN):$(PATH)

demo: install
	@examples/demo.sh

# More workers than cores, since many tests wait for other processes.
test: install
	$(VENV)/bin/pytest -n $(WORKERS) --dist worksteal

# The tests of the client again, with the Python scripts and then with the C front end under the sanitizers.
test-front-ends: install
	$(call test_commands,python,)
	$(call test_commands,c,-Werror -g -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all)

CLIENT_TESTS := $(addprefix tests/fast/,client/test_calling.py client/test_replies.py \
	$(addprefix server/test_,commands.py submitting.py file_copies.py interactive.py outages.py))

# A sanitizer's report fails the run even where a test ignores how its command ended.
# Without -no-pie, older sanitizers crash at random on kernels that randomize many address bits.
define test_commands
	set -e; folder=$$(mktemp -d); trap 'cat "$$folder"/report.* 2>/dev/null || :; rm -r "$$folder"' EXIT; \
	XCE_FRONT_END=$(1) CFLAGS="$(2)" LDFLAGS=-no-pie "$(BIN)/python" -m tools.build_commands "$$folder/bin"; \
	ASAN_OPTIONS=log_path=$$folder/report UBSAN_OPTIONS=log_path=$$folder/report XCE_TEST_COMMANDS=$$folder/bin \
		$(VENV)/bin/pytest -n $(WORKERS) --dist worksteal $(CLIENT_TESTS); \
	test "$$(ls "$$folder")" = bin
endef

# One test at a time: they hold leases of a few seconds.
test-cluster: install
	XCE_TEST_CLUSTER=required $(VENV)/bin/pytest tests/slow/cluster

# Needs root to make accounts, nats-server, and busybox, podman and apptainer on PATH. XCE_TEST_APPTAINER may name the last.
test-containers: install
	$(VENV)/bin/pytest tests/slow/containers

nats-server: install
	.ci/fetch-nats-server "$(BIN)"

promtool: install
	.ci/fetch-promtool "$(BIN)"

# Needs Chromium on PATH, or named by XCE_TEST_CHROMIUM.
test-web: install
	XCE_TEST_CLUSTER=required $(VENV)/bin/pytest -n 2 tests/slow/browser

test-install: install
	$(VENV)/bin/pytest -n 2 tests/slow/install

# The workflow tools are large and have their own needs, so they get an environment of their own.
test-clients: clients-environment
	$(CLIENTS)/bin/pytest -n 2 tests/slow/clients

clients-environment: $(CLIENTS)/.installed $(CLIENTS)/servers/.installed

$(CLIENTS)/.installed: pyproject.toml $(COMMAND_SOURCES) $(addprefix tests/slow/clients/,requirements.txt constraints.txt)
	test -x $(CLIENTS)/bin/pip || $(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/python -m pip install --quiet --disable-pip-version-check --editable . \
		--constraint tests/slow/clients/constraints.txt --requirement tests/slow/clients/requirements.txt
	@touch "$@"

$(CLIENTS)/servers/.installed: tests/slow/clients/servers.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch "$@"

# Needs root on Debian 12, where it installs qemu and systemd, and nats-server on PATH.
test-vm: install
	$(VENV)/bin/python -m tests.slow.vm $(ARGS)

test-faults: test-crashes test-seeds

test-crashes: install
	$(VENV)/bin/pytest -n 2 --dist worksteal tests/slow/faults

test-seeds: install
	$(VENV)/bin/python -m tests.slow.faults.simulation 1 $(SEEDS)

# atheris is built for few versions of Python, so it is not among the tools that every developer must install.
fuzz: install
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt atheris
	$(VENV)/bin/python -m tests.slow.fuzz $(FUZZ_SECONDS)

soak: install
	$(VENV)/bin/python benchmarks/soak.py $(JOBS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	folder=$$(mktemp -d); trap 'rm -r "$$folder"' EXIT; \
	XCE_FRONT_END=c CFLAGS=-Werror $(VENV)/bin/python -m tools.build_commands "$$folder/bin"

# Beside those of Slurm, HyperQueue and xargs that are installed. ARGS goes to the benchmark: try ARGS=--help.
bench: bench-peers

# bench-scale runs benchmarks/scale.py, and so on.
bench-%: install
	@$(VENV)/bin/python benchmarks/$*.py $(ARGS)

# The replay needs logs in $XCE_TEST_DATA/traces, and a reference simulator.
# Left out: picker, right_sizing and start_estimates, which also need logs, and soak, which is a test.
bench-all: install
	for name in peers restart single_machine scale explaining failures sweeps api pack esub licences dependencies job_groups advance_reservations host_changes prediction_cost picker_scale growth cluster many_hosts failover; do $(VENV)/bin/python benchmarks/$$name.py || exit; done
ifeq ($(and $(XCE_TEST_DATA),$(XCE_REFERENCE_SIMULATOR)),)
	@echo "Log replay was not measured: set XCE_TEST_DATA and XCE_REFERENCE_SIMULATOR, as docs/reference/performance.md describes."
else
	$(VENV)/bin/python benchmarks/replay.py "$(XCE_TEST_DATA)/traces" "$(XCE_REFERENCE_SIMULATOR)"
endif

hyperqueue:
	$(PYTHON) -m venv .venv-hyperqueue
	.venv-hyperqueue/bin/python -m pip install --quiet --disable-pip-version-check hyperqueue==0.27.0
