# Each target sets up what it needs in .venv. Only Python 3.11 or later is required.
PYTHON ?= python3
KILLS ?= 100
LIVES ?= 100
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint bench soak setup pins

demo: .venv/.core
	$(BIN)/turnmill run configs/demo.yaml

# .ci/run has the tests that need a service, torch or a browser.
test: setup
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not (slow or services or torch or browser)"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks

# Takes a few seconds for each life, and one for each kill: make soak LIVES=1000 KILLS=1000
soak: setup
	$(BIN)/python -m tests.lives --lives $(LIVES)
	$(BIN)/python -m tests.soak --kills $(KILLS)

setup: .venv/.dev

# Adds a pin for each new dependency, and keeps the others. Needs uv.
pins:
	uv pip compile --quiet --universal --python-version 3.11 --no-annotate --extra dev --extra lora \
		--custom-compile-command "make pins" --output-file constraints.txt pyproject.toml

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Turnmill needs Python 3.11 or later. Name one: make PYTHON=python3.11" >&2; exit 1; }
	@$(PYTHON) -m venv .venv || { rm -r .venv; exit 1; }

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Turnmill into .venv, which takes about a minute."
	@$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Turnmill and its development tools into .venv, which takes a few minutes."
	@$(INSTALL) --editable '.[dev]'
	@touch .venv/.core $@
