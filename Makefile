PYTHON ?= python3
BIN := .venv/bin
KERNEL := src/forebay/kernel/c
BUILD := pyproject.toml setup.py $(wildcard $(KERNEL)/*)

.PHONY: install demo test test-slow test-no-kernel test-lowest test-installs \
	lint wheel fuzz chaos benchmark gpu-check

install: .venv/.dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The demo needs torch alone, so it does not wait for the tests' many packages.
.venv/.demo: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[torch]"
	touch $@

.venv/.dev: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.demo

demo: .venv/.demo
	$(BIN)/forebay demo

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m "not slow"

# A file's tests stay in one process, so that a cluster or a job of several ranks starts once.
test-slow: install
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m slow

# The tests of images, numbers and gathered rows again, as where there is no compiler.
test-no-kernel: install
	FOREBAY_KERNEL=0 $(BIN)/python -m pytest -n auto --maxprocesses 4 tests/decoders tests/release \
		tests/transforms/test_pixels.py tests/formats/text/test_numbers.py \
		tests/formats/columnar/test_arrow.py tests/formats/columnar/test_numpy.py

# The core tests, on the lowest version of each library that pyproject.toml allows.
LOWEST := .venv-lowest
LOWEST_EXTRAS := $(addprefix --extra ,torch s3 gcs azure codecs hf fsspec chats)
LOWEST_TOOLS := azure-storage-blob flask flask-cors hypothesis "moto[s3]" pandas psutil pycocotools \
	pyftpdlib pytest pytest-timeout "setuptools>=77" tiktoken torchvision
LOWEST_TESTS := tests/release tests/order tests/formats tests/decoders tests/kernel tests/storage \
	tests/language/test_tokenize.py \
	--ignore tests/formats/columnar/test_huggingface.py --ignore tests/formats/columnar/test_labels.py

$(LOWEST)/.done: $(BUILD)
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
	$(BIN)/clang-format --dry-run --Werror $(KERNEL)/* tests/kernel/*.c
	$(CC) -std=c11 -O2 -Wall -Wextra -Wshadow -Werror -shared -fPIC -o /dev/null $(KERNEL)/*.c \
		-I$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")

# The wheel is built from the sdist. auditwheel refuses one that lacks the kernel. For Linux only.
wheel: | $(BIN)/python
	$(BIN)/python -m pip install --quiet auditwheel build patchelf
	rm -rf dist build/wheel
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist

# The README's example after each way of installing. Give the oldest and the newest Python.
PYTHONS ?= python3.11 python3.14

test-installs: wheel
	$(BIN)/python tests/installs.py $(PYTHONS)

# It needs clang with libFuzzer. An input that fails is left in tests/kernel/findings, as a test.
CLANG ?= clang
FUZZ_SECONDS ?= 1200

fuzz: install
	$(BIN)/python -m tests.kernel.fuzz seed build/fuzz-inputs
	$(CLANG) -std=c11 -O2 -g -ffp-contract=off -fsanitize=fuzzer,address,undefined \
		-fno-sanitize-recover=all -I$(KERNEL) -o build/fuzz tests/kernel/fuzz.c \
		$(filter-out %/module.c,$(wildcard $(KERNEL)/*.c))
	mkdir -p tests/kernel/findings
	build/fuzz build/fuzz-inputs -max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=10 \
		-artifact_prefix=tests/kernel/findings/
	$(BIN)/python -m tests.kernel.fuzz compare build/fuzz-inputs

chaos: install
	$(BIN)/python -m tests.chaos.run
	$(BIN)/python -m tests.chaos.fuzz --cases 1000

benchmark: install
	$(BIN)/python -m benchmarks

# It keeps a torch that the machine has, which may be built for the machine's driver.
GPU := .venv-gpu

$(GPU)/.done: $(BUILD)
	$(PYTHON) -m venv --system-site-packages $(GPU)
	$(GPU)/bin/python -m pip install --quiet --editable ".[torch,s3,chats]" accelerate lightning \
		psutil pytest pytest-timeout torchvision
	touch $@

gpu-check: $(GPU)/.done
	$(GPU)/bin/python -m pytest tests/gpu
	$(GPU)/bin/python -m benchmarks.gpu $(GPU_OPTIONS)
