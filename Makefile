PYTHON ?= python3
# For a GPU or a TPU: make run EXTRAS=dev,cuda12 (or dev,tpu)
EXTRAS ?= dev
BIN := .venv/bin
INSTALL ?= $(BIN)/python -m pip install
INSTALLED := .venv/installed-$(EXTRAS)
PEERS := .venv-peers

.PHONY: install run test lint docs bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --editable ".[$(EXTRAS)]"
	touch $@

run: install
	$(BIN)/python -m cljax.main --config configs/tarc.py

# Three on two cores, because some tests wait for other processes.
test: install
	$(BIN)/python -m pytest -q --numprocesses 3

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/mkdocs build --strict

# Refills the reference and the tables of figures, and builds the site into build/site.
docs: install
	$(BIN)/python -m tools.docs
	$(BIN)/mkdocs build --strict

$(PEERS)/installed: benchmarks/speed/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

# BENCH names the cases and options: make bench BENCH="--help"
bench: install $(PEERS)/installed
	$(BIN)/python -m benchmarks.speed $(BENCH)
