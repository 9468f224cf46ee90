PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start Python hundreds of times, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-versions coverage lint install

demo: $(VENV)/.installed
	$(BIN)/megatrain train

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-versions:
	PYTHON=$(PYTHON) ARGS="$(ARGS)" .ci/versions

coverage: $(VENV)/.installed-dev
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report --show-missing --skip-covered

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py constraints.txt | $(BIN)/python
	PYTHON=$(BIN)/python EDITABLE=1 docker/install.sh
	touch $@

$(VENV)/.installed-dev: pyproject.toml setup.py constraints.txt | $(BIN)/python
	PYTHON=$(BIN)/python EDITABLE=1 docker/install.sh dev
	touch $@ $(VENV)/.installed
