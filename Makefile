PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTHONS := $(foreach minor,7 8 9 10 11 12 13 14,py-3.$(minor))
OTHERS := $(foreach name,tf-2.15 tf-2.4 tf-1.15 glibc-2.17 $(PYTHONS),.envs/$(name)/installed)
TENSORFLOWS := $(addprefix .envs/tf-,1.15 $(addprefix 2.,$(shell seq 0 21)))
MACHINE := $(shell uname -m)
WHEELS ?= $(MACHINE)

export TFLEAK_STRICT_BUILD := 1

.PHONY: demo environments test test-all lint accuracy scenarios reports manual dist sdist

demo: $(INSTALLED)
	$(BIN)/tfleak scenario run --python $(BIN)/python reinit/rebuild

environments: $(INSTALLED) $(OTHERS)

test: environments
	$(BIN)/pytest -n 2 --dist loadscope -m "not slow"

test-all: environments
	$(BIN)/pytest -n 2 --dist loadscope

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accuracy: $(INSTALLED) $(TENSORFLOWS:=/installed)
	$(BIN)/pytest tests/capture/test_api.py
	$(BIN)/python tests/known_holdings.py $(TENSORFLOWS:=/bin/python) $(BIN)/python

scenarios: $(INSTALLED)
	$(BIN)/tfleak scenario run --python $(BIN)/python --all

reports: $(INSTALLED)
	$(BIN)/python reports/regenerate.py

manual: $(INSTALLED)
	$(BIN)/python tests/transcripts.py

# Wheels are built from the sdist. With cross-compilers: make dist WHEELS="x86_64 aarch64"
dist: $(WHEELS:%=wheel-%)

sdist: $(INSTALLED)
	rm -rf dist build/wheels
	$(BIN)/python -m build --sdist

wheel-%: sdist
	_PYTHON_HOST_PLATFORM=linux-$* CC="$(if $(filter $*,$(MACHINE)),$(CC),$*-linux-gnu-gcc)" \
		$(BIN)/pip wheel -q --no-deps --no-cache-dir -w build/wheels dist/*.tar.gz
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair -w dist build/wheels/*_$*.whl
	ls dist/*manylinux2014_$**.whl

$(INSTALLED): pyproject.toml setup.py $(wildcard tfleak/native/* tfleak/supervisor/injection/*.c)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[tensorflow,dev]'
	$(BIN)/python -m compileall -q tfleak  # as pip does for an install that is not editable
	touch $@

.envs/%/installed: | $(INSTALLED)
	$(BIN)/python tests/interpreters.py $(@D)
	touch $@
