PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=auto --maxprocesses=8

.PHONY: demo test test-slow test-lowest lint gpu

demo: .venv/has-base
	$(BIN)/effpath demo --force

test: .venv/has-test
	$(PYTEST)

# Downloads three pretrained models, and needs Chromium and Fashion-MNIST: see data/README.md.
test-slow: .venv/has-dev
	$(PYTEST) -m slow

# The tests at the oldest version of each package that setup.cfg allows, in an environment of their own.
test-lowest: BIN := .venv-lowest/bin
test-lowest: .venv-lowest/installed
	$(PYTEST)

# The tests on CUDA, then the benchmark: make gpu PHOTOS=folder, with at least 64 photos.
gpu: .venv/has-dev
	@test -d "$(PHOTOS)" || { echo "Name a folder of photos: make gpu PHOTOS=folder"; exit 1; }
	$(BIN)/python -c "import torch; print(torch.cuda.get_device_name())"
	$(BIN)/pytest -q -k cuda
	$(BIN)/python -m experiments.benchmark --device cuda --photos "$(PHOTOS)" --batch 64 --no-baseline
	$(BIN)/python -m experiments.benchmark_relevance --device cuda --tokens 0

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv-lowest/installed: setup.cfg
	$(PYTHON) -m venv --clear $(@D)
	sed -nE 's/.* ([a-z0-9-]+)>=([0-9.]+)$$/\1==\2/p' setup.cfg > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/lowest.txt --editable ".[test,timm]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# pip leaves the compiled kernels of an earlier plain install behind, and their folder would hide the editable one.
.venv/has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable "$(if $(filter base,$*),.,.[$*])"
	rm -rf .venv/lib/python*/site-packages/effpath
	touch $@
