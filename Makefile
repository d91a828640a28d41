PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST ?= .venv-oldest
SUITE := -m pytest -n 2 --dist loadgroup

.PHONY: demo test test-oldest lint book

demo: $(VENV)/.core
	$(BIN)/python -m diffot_lightning.demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python $(SUITE)

# The suite again, on the lowest version of each dependency that pyproject.toml allows.
test-oldest: $(VENV)/.dev
	$(BIN)/uv venv --clear --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --python $(OLDEST) --resolution lowest-direct -e ".[dev]"
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python $(SUITE)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

book: $(VENV)/.book
	$(BIN)/jupyter-book build book

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.book $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@
