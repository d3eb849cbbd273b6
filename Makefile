# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The extra for CuPy's CUDA version: cu12 if the driver is that old, else cu13.
CUDA ?= $(if $(shell nvidia-smi 2>/dev/null | grep 'CUDA Version: 12'),cu12,cu13)

.PHONY: demo test lint test-gpu format clean

demo: $(VENV)/.installed
	$(BIN)/gemm-planner demo

test: lint
	$(BIN)/pytest -n auto --maxprocesses 8

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu: $(VENV)/.installed-for-tests
	PLANNER_REQUIRE_GPU=1 $(BIN)/pytest -n auto --maxprocesses 16 -m gpu

format: $(VENV)/.installed-for-tests
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$(CUDA)]'
	touch $@

$(VENV)/.installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$(CUDA),test]'
	touch $@ $(VENV)/.installed
