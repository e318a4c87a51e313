PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Processes of one thread each get through tiny models faster than one of many. Files keep the order that
# tests/conftest.py gives them.
PROCESSES := 2
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(PROCESSES) --dist loadfile --no-loadscope-reorder

.PHONY: quickstart test test-fast lint fuzz soak bench gpu gpu-bundle docs

quickstart: .venv/core
	$(BIN)/atoll train quickstart

# One more than two cores can run, since tests in containers spend much of their time waiting.
test: PROCESSES := 3
test: lint
	$(PYTEST)

test-fast: .venv/dev
	$(PYTEST) -m "not slow"

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/dev
	$(PYTEST) tests/test_fuzz.py --hypothesis-profile deep

soak: .venv/dev
	$(BIN)/python -m benchmarks.soak --seed $(or $(SEED),0) --faults $(or $(FAULTS),100)

# Each runs even if one before it missed a target. `make bench BENCH=gateway` runs one.
BENCH ?= quickstart spending probe multi_domain step time_to_success sharing turns hybrid hybrid_sampler decode_host routing hardware sao compaction rao taskgen hints presets dpo distill lora vlm images shop computer_use cluster islands outer asynchronous scale gateway harnesses sandbox prepare viewer
bench: .venv/dev
	@status=0; for name in $(BENCH); do echo "== $$name"; $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

# For a machine with CUDA. Install vllm, sglang or FlashAttention in .venv first, to try those too.
gpu: .venv/dev
	$(PIP) --editable ".[gpu]"
	@status=0; $(BIN)/python -m benchmarks.gpu || status=1; $(BIN)/python -m benchmarks.gpu_paths || status=1; \
	$(BIN)/pytest tests/model tests/learn tests/sample || status=1; \
	$(MAKE) bench BENCH="quickstart lora sao" || status=1; exit $$status

# The wheels with which scripts/gpu_check.sh runs on a machine that has no network.
gpu-bundle: .venv/dev
	$(BIN)/python scripts/gpu_bundle.py

docs: .venv/dev
	$(BIN)/python scripts/keys.py > docs/keys.md

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/dev: .venv/core
	$(PIP) --editable ".[dev]"
	touch $@
