# Every target sets up what it needs in $(VENV).
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin

# libvirt-python is compiled against libvirt's headers. Without them its tests skip.
LIBVIRT := $(shell pkg-config --exists libvirt 2>/dev/null && echo -libvirt)
BASE := $(VENV)/.stamp-base
TOOLS := $(VENV)/.stamp-tools$(LIBVIRT)
EXTRAS := test,postgresql,mysql,placement$(LIBVIRT:-%=,%)

# The tests start hundreds of processes, each of which would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: simulate demo test lint docs sample

demo: $(BASE)
	@$(BIN)/reserver demo

PLACEMENT_VENV ?= .venv-placement
PLACEMENT := $(PLACEMENT_VENV)/.stamp
export PLACEMENT_VENV

# Without apt-get, the tests that need Ganeti's own programs skip.
GANETI_TOOLS ?= .venv-ganeti
GANETI := $(if $(shell command -v apt-get),$(GANETI_TOOLS)/.stamp)
export GANETI_TOOLS

test: $(TOOLS) $(PLACEMENT) $(GANETI)
	$(MAKE) -j 2 --output-sync lint test-lowest
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -n 3 --dist loadfile

# The main paths again, with every dependency at the lowest version that setup.cfg allows.
LOWEST ?= .venv-lowest
.PHONY: test-lowest
test-lowest: $(LOWEST)/.stamp
	$(LOWEST)/bin/pytest -q --durations=3 tests/lowest tests/unit/flows/test_boot.py \
	  tests/unit/importers tests/integration/cmd/commands/test_reservations.py \
	  tests/unit/worker/planning/test_evacuations.py::test_guests_of_4_3_and_3_all_go_to_hosts_of_6_and_4 \
	  tests/integration/placement/server/test_auth.py \
	  tests/integration/placement/server/test_daemon.py::test_the_life_of_a_daemon_with_two_processes

# pip takes minutes to find what goes with such old versions, and uv takes seconds.
$(LOWEST)/.stamp: $(TOOLS) tests/lowest/pins.py
	$(PYTHON) -m venv --clear --without-pip $(LOWEST)
	$(PYTHON) tests/lowest/pins.py > $(LOWEST)/pins.txt
	$(BIN)/uv pip install -q --python $(LOWEST)/bin/python -c $(LOWEST)/pins.txt \
	  -e '.[postgresql,mysql,excel,placement]' hypothesis psutil pytest pytest-timeout
	@touch $@

# Servers that Debian does not have. Installing them needs micromamba.
SERVERS ?= .venv-servers
.PHONY: test-infrastructure
test-infrastructure: $(TOOLS) $(SERVERS)/rabbitmq4 $(SERVERS)/mysql8
	TEST_SERVERS=$(SERVERS) PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest tests/infrastructure

$(SERVERS)/rabbitmq4:
	micromamba create -q -y -p $(abspath $@) -c conda-forge 'rabbitmq-server=4'

$(SERVERS)/mysql8:
	micromamba create -q -y -p $(abspath $@) -c conda-forge 'mysql-server=8'

# Real Nova and Keystone on reserver-placement. OPENSTACK takes pytest's arguments.
NOVA_VENV ?= .venv-nova
KEYSTONE_VENV ?= .venv-keystone
OPENSTACK ?= tests/openstack
.PHONY: test-openstack
test-openstack: $(TOOLS) $(NOVA_VENV)/.stamp $(KEYSTONE_VENV)/.stamp
	CI=true NOVA_VENV=$(NOVA_VENV) KEYSTONE_VENV=$(KEYSTONE_VENV) PLACEMENT_VENV=$(NOVA_VENV) \
	  PATH="$(abspath $(BIN)):$$PATH:/usr/sbin" $(BIN)/pytest -n 3 --dist loadgroup $(OPENSTACK)

# The .pth file comes first, so that not even a half-made environment lacks it.
define openstack-venv
$(PYTHON) -m venv --clear --without-pip $(@D)
cp tests/openstack/loopback.pth $(@D)/lib/python3*/site-packages/
$(BIN)/uv pip install -q --python $(@D)/bin/python -r $<
endef

# Nova's functional tests look for its etc folder beside the package.
$(NOVA_VENV)/.stamp: tests/openstack/nova.txt tests/openstack/loopback.pth | $(TOOLS)
	$(openstack-venv)
	$(BIN)/uv pip install -q --python $(@D)/bin/python --no-deps -e .
	ln -s ../../../etc $(@D)/lib/python3*/site-packages/
	@touch $@

$(KEYSTONE_VENV)/.stamp: tests/openstack/keystone.txt tests/openstack/loopback.pth | $(TOOLS)
	$(openstack-venv)
	@touch $@

SEEDS ?= 10000
simulate: $(TOOLS)
	$(BIN)/python -m tests.faults.simulation 0 $(SEEDS)

.PHONY: faults
DATABASES ?= postgresql mariadb
SEED ?= 1
REQUESTS ?= 10000
FAULTS ?= 150
faults: $(TOOLS)
	set -e; for each in $(DATABASES); do $(BIN)/python -m tests.faults.campaign $$each \
	  --seed $(SEED) --requests $(REQUESTS) --faults $(FAULTS); done
	$(BIN)/python -m tests.faults.campaign $(firstword $(DATABASES)) --cluster \
	  --seed $(SEED) --requests $$(($(REQUESTS) / 5)) --faults $$(($(FAULTS) / 5))

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(TOOLS)
	$(BIN)/sphinx-build -q -W -E -b html doc build/html
	@echo "The manual is at build/html/index.html"

sample: $(BASE)
	$(BIN)/oslo-config-generator --config-file etc/config-generator.conf

.PHONY: compare-placement
compare-placement: $(TOOLS) $(PLACEMENT)
	$(BIN)/python -m tests.placement.compare
	$(BIN)/python -m tests.placement.importing
	$(BIN)/python -m tests.placement.conformance.sequences

# CLUSTERS is how many random clusters hail and reserver-iallocator both answer.
CLUSTERS ?= 3000
.PHONY: compare-ganeti
compare-ganeti: $(TOOLS) $(GANETI)
	$(BIN)/python -m tests.ganeti.compare 0 $(CLUSTERS)

# hail and the master's validators. They are only unpacked, so no daemon is installed or started.
$(GANETI_TOOLS)/.stamp: tests/ganeti/packages.txt
	mkdir -p $(@D)/packages
	rm -f $(@D)/packages/*.deb
	cd $(@D)/packages && apt-get download -qq $$(cat $(abspath $<))
	set -e; for each in $(@D)/packages/*.deb; do dpkg-deb -x $$each $(@D); done
	@touch $@

# BENCH takes section names and flags: make bench BENCH=--help
.PHONY: bench
bench: $(VENV)/.stamp-bench $(PLACEMENT) $(GANETI)
	$(BIN)/python -m tests.bench $(BENCH)

# A real Placement, which knows the same standard traits and resource classes as we do.
$(PLACEMENT): tests/placement/requirements.txt | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(PLACEMENT_VENV)
	$(BIN)/uv pip install -q --python $(PLACEMENT_VENV)/bin/python -r $< \
	  $$($(BIN)/uv pip freeze -q --python $(BIN)/python | grep -E '^os-(traits|resource-classes)==')
	@touch $@

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check uv

$(VENV)/.stamp-bench: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e '.[bench,postgresql]'
	@touch $@ $(BASE)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(BASE): setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e .
	@touch $@

$(TOOLS): setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e '.[$(EXTRAS)]'
	@touch $@ $(BASE)
