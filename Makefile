PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --dist loadgroup --durations=15
ON_NULL_GPU := $(BIN)/python benchmarks/null_gpu/environment.py -m pytest -n 2 --durations=15 tests/rehearsal tests/gpu

.PHONY: install setup demo test test-slow test-matrix test-layouts test-rehearsal test-rehearsal-all test-gpu check

# What a user needs.
install: .venv/.installed-runtime

# That, and the tools for tests and checks.
setup: .venv/.installed

.venv/.installed-runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed: .venv/.installed-runtime
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/pretrain run demo

# Three workers keep two cores busy, since the tests of Slurm and of the watchdog mostly wait.
test: setup
	timeout 1800 $(PYTEST) -n 3 -m "not slow and not matrix and not layouts and not rehearsal"

test-slow: setup
	timeout 3300 $(PYTEST) -n 2 -m slow

test-matrix: setup
	timeout 7200 $(PYTEST) -n 2 -m "matrix and not rehearsal"
	timeout 1800 $(BIN)/python tests/support/families.py
	timeout 1800 $(BIN)/python tests/support/mixtures.py
	timeout 1800 $(BIN)/python tests/support/widths.py
	timeout 7200 $(BIN)/python benchmarks/faults.py

test-layouts: setup
	timeout 5400 $(PYTEST) -m layouts
	timeout 5400 $(BIN)/python tests/support/layouts.py

# The first call for each version of torch installs its CUDA build, of 5 GB, under .venv.
test-rehearsal: setup
	timeout 1500 $(ON_NULL_GPU) -m "rehearsal and not matrix"

test-rehearsal-all: setup
	timeout 5400 $(ON_NULL_GPU)
	NULL_GPU_TORCH=newest timeout 5400 $(ON_NULL_GPU)

test-gpu: setup
	timeout 2400 $(BIN)/python benchmarks/gpu.py

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	timeout 600 $(BIN)/mypy
	$(BIN)/lint-imports --no-cache
