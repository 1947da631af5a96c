PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint gpu

demo: .venv/.base
	$(BIN)/python docs/examples/digits.py

test: .venv/.dev lint
	$(BIN)/pytest -n auto --maxprocesses 4

quick: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

gpu: .venv/.dev
	$(BIN)/pytest -m gpu tests benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/.base
