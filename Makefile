PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-lowest lint chaos benchmark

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
	$(BIN)/python -m pytest -n auto --maxprocesses 4

# The core tests, on the lowest version of each library that pyproject.toml allows.
LOWEST := .venv-lowest
LOWEST_EXTRAS := $(addprefix --extra ,torch s3 gcs azure codecs hf fsspec)
LOWEST_TOOLS := azure-storage-blob flask flask-cors hypothesis "moto[s3]" pandas psutil pyftpdlib \
	pytest pytest-timeout torchvision
LOWEST_TESTS := tests/release tests/order tests/formats tests/decoders tests/storage \
	--ignore tests/formats/columnar/test_huggingface.py --ignore tests/formats/columnar/test_labels.py

$(LOWEST)/.done: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST)/bin/python --resolution lowest-direct \
		--no-deps $(LOWEST_EXTRAS) pyproject.toml --output-file $(LOWEST)/versions.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python \
		--requirement $(LOWEST)/versions.txt --editable . $(LOWEST_TOOLS)
	touch $@

test-lowest: $(LOWEST)/.done
	$(LOWEST)/bin/python -m pytest $(LOWEST_TESTS)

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
