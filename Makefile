PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The stages in dvc.yaml call `python`.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: run test pytest test-quick lint constraints

run: $(VENV)/.installed  ## Train, evaluate and publish what params.yaml names
	$(BIN)/dvc repro
	@echo
	@$(BIN)/speechmill status
	@echo
	@echo "For these commands, first: source $(BIN)/activate"

test: $(VENV)/.installed-dev  ## Every check that needs no root
	@$(MAKE) --no-print-directory --jobs 2 lint pytest  # mypy alone would leave a core idle.

pytest: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not cluster"

test-quick: $(VENV)/.installed-dev  ## About two minutes
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow and not cluster"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

constraints: $(VENV)/.installed-dev  ## Pin what is installed
	$(BIN)/python -m pip list --format freeze --exclude speechmill --exclude pip \
		| sed 's/+.*//' > constraints.txt

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Speechmill needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing into $(VENV), which takes a few minutes the first time."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	@touch $@
