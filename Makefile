PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench chaos docs servers

demo: $(VENV)/.runtime
	$(BIN)/seqctl demo
	@echo "To put seqctl on your PATH: . $(abspath $(BIN))/activate"

test: $(VENV)/.dev servers
	$(BIN)/pytest -n 4 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench servers
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.dev servers
	$(BIN)/python -m tests.chaos --long $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python -m scripts.generate_docs

servers:
	@$(PYTHON) -m scripts.install_servers

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
