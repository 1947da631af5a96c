PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
PYTEST_ARGS ?= -n auto --maxprocesses 4

.PHONY: demo test suite quick lint docs gpu oldest

demo: .venv/.base
	$(BIN)/python docs/examples/digits.py

test: lint suite

suite: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

quick: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# Any warning, such as a broken link or a malformed docstring, fails it.
docs: .venv/.docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs
	@echo "The manual is in build/docs/index.html"

gpu: .venv/.dev
	$(BIN)/pytest -m gpu tests benchmarks

# The quick tests, with the lowest version of each package that pyproject.toml allows.
oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -m "not slow" $(PYTEST_ARGS)

$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install uv
	$(OLDEST)/bin/uv pip install --python $(OLDEST)/bin/python --resolution lowest-direct -e ".[dev]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install $(PIP_ARGS) -e ".[dev,docs]"
	touch $@ .venv/.base .venv/.docs

.venv/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[docs]"
	touch $@ .venv/.base
