PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Users need only torch>=2.4. The pin keeps development on one known build.
INSTALL = $(BIN)/python -m pip install --quiet torch==2.13.0

.PHONY: demo test lint bench clean

demo: $(VENV)/.core
	$(BIN)/python -m shim demo

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/.core: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) --editable '.[test,bench]'
	touch $@
