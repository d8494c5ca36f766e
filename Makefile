PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --durations=15

.PHONY: setup demo test test-slow test-matrix test-gpu check

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/pretrain run demo

test: setup
	timeout 1500 $(PYTEST) -m "not slow and not matrix"

test-slow: setup
	timeout 1200 $(PYTEST) -m slow

test-matrix: setup
	timeout 1800 $(PYTEST) -m matrix
	timeout 1800 $(BIN)/python tests/families.py
	timeout 7200 $(BIN)/python benchmarks/faults.py

test-gpu: setup
	timeout 3600 $(BIN)/pytest -m gpu
	timeout 3600 $(BIN)/python benchmarks/speed.py

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	timeout 600 $(BIN)/mypy
	$(BIN)/lint-imports --no-cache
