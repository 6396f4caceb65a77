# Each target first sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
JOBS ?= 2

BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -ra
# Tests in one file share their launches of ranks.
WORKERS := --numprocesses $(JOBS) --dist loadfile

.PHONY: demo test test-slow test-gpu test-install lint format

demo: $(VENV)/train.installed
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		-m msa_dist train --config launch/recipes/tiny.yaml --output_dir runs/demo

test: $(VENV)/dev.installed
	$(PYTEST) $(WORKERS) -m "not slow and not gpu"

test-slow: $(VENV)/dev.installed
	$(PYTEST) $(WORKERS) -m "slow and not gpu"

test-gpu: $(VENV)/dev.installed
	$(PYTEST) -m gpu

test-install:
	PYTHON=$(PYTHON) TORCH='$(TORCH)' .ci/test-install

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/dev.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(VENV)/torch.installed:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)'
# A CUDA build of torch brings its own Triton. A CPU build gets the one that the kernels were measured with.
	$(BIN)/pip show --quiet triton 2> /dev/null || $(BIN)/pip install triton==3.6.0
	touch $@

$(VENV)/%.installed: $(VENV)/torch.installed pyproject.toml
	$(BIN)/pip install --editable '.[$*]'
	touch $@
