PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: quickstart test test-fast lint bench docs

quickstart: .venv/core
	$(BIN)/atoll train quickstart

test: lint
	$(BIN)/pytest

test-fast: .venv/dev
	$(BIN)/pytest -m "not slow"

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each runs even if one before it missed a target. `make bench BENCH=gateway` runs one.
BENCH ?= quickstart step sao compaction asynchronous gateway sandbox
bench: .venv/dev
	@status=0; for name in $(BENCH); do echo "== $$name"; $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

docs: .venv/dev
	$(BIN)/python scripts/keys.py > docs/keys.md

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/dev: .venv/core
	$(PIP) --editable ".[dev]"
	touch $@
