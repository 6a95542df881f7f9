PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint chaos benchmark

install: .venv/.dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The demo needs torch alone, so it does not wait for the tests' many packages.
.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[torch]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.demo

demo: .venv/.demo
	$(BIN)/forebay demo

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: install
	$(BIN)/python -m tests.chaos.run
	$(BIN)/python -m tests.chaos.fuzz --cases 1000

benchmark: install
	$(BIN)/python -m benchmarks
