# Each target first sets up what it needs in .venv, given Python 3.11 or newer and a C++ compiler.
#
#   make check      run every operator and fuse, and say where and how it ran
#   make test       the everyday tests; ARGS passes options to pytest, as in ARGS="--slow -k pow"
#   make lint       ruff, mypy and clang-format
#   make gpu-test   every test, with the long checks; an error without a GPU

PYTHON ?= python3
VENV ?= .venv

# The extra for this machine's GPU, if it has one. CUDA 13 needs driver 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
            | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
INSTALLED := $(VENV)/.jaxops$(CUDA:%=-%)
# Each process takes its own share of a GPU's memory.
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8

.PHONY: check test lint gpu-test

check: $(INSTALLED)
	$(BIN)/python -m jaxops

test: $(VENV)/.group-test
	$(PYTEST) --dist worksteal $(ARGS)

gpu-test: $(VENV)/.group-test
	$(PYTEST) --require-gpu --slow --proofs --dist loadgroup $(ARGS)

lint: $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(wildcard lib/*/* tests/*/*.cc tests/*/*.h)

# pip 25.1 is the first with dependency groups.
$(VENV)/.pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo 'jaxops needs Python 3.11 or newer. Name one: make PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	@touch $@

# The install is editable, so only a change to the native module needs another.
$(INSTALLED): $(VENV)/.pip pyproject.toml CMakeLists.txt $(wildcard lib/runtime/*)
	$(INSTALL) --editable '.$(CUDA:%=[%])'
	@touch $@

$(VENV)/.group-%: pyproject.toml | $(INSTALLED)
	$(INSTALL) --group $*
	@touch $@
