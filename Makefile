PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmarks

demo: .venv/.core
	$(BIN)/snugbatch demo

test: lint
	$(BIN)/pytest -n auto --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmarks: .venv/.test
	$(BIN)/pip install --quiet --group benchmarks
	$(BIN)/pip install --quiet --no-deps megatron-core
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/tokenizers-1.0 tokenizers==1.0.0
	$(BIN)/python -m benchmarks

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.test: .venv/.core
	$(BIN)/pip install --quiet --no-compile --editable ".[all]" --group test
	touch $@
