PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-all test-gpu check

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/pretrain run demo

test: setup
	timeout 2100 $(BIN)/pytest -n 2 --dist worksteal -m "$(MARKERS)"
test: MARKERS ?= not slow

test-all:
	$(MAKE) test MARKERS=

test-gpu: setup
	timeout 1800 $(BIN)/pytest -m gpu

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	timeout 600 $(BIN)/mypy
	$(BIN)/lint-imports --no-cache
