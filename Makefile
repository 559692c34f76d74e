PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=auto --maxprocesses=8

.PHONY: demo test test-slow lint

demo: .venv/has-base
	$(BIN)/effpath demo --force

test: .venv/has-test
	$(PYTEST)

# Downloads three pretrained models, and needs Chromium and Fashion-MNIST: see data/README.md.
test-slow: .venv/has-dev
	$(PYTEST) -m slow

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable "$(if $(filter base,$*),.,.[$*])"
	touch $@
