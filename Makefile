# Each target first builds .venv from the lock file, if it is not there yet.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock --editable

.PHONY: demo lab notebooks docs test test-real lint install install-all lock

demo: install
	$(BIN)/ictlens demo

lab: install
	$(INSTALL) ".[notebooks]"
	$(BIN)/jupyter lab notebooks

notebooks: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" python notebooks/run.py $(OPTIONS)

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

test: .venv/.dev
	$(BIN)/pytest

test-real: .venv/.dev
	$(BIN)/pytest -m real

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.base

install-all: .venv/.dev
	$(INSTALL) ".[groundingdino]"

lock:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-header --no-annotate -o requirements.lock

.venv/.base: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	@echo "Installing ictlens and its dependencies into .venv; the first time takes a few minutes."
	$(INSTALL) .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) ".[dev]"
	touch $@
