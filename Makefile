# Each target first sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
JOBS ?= 2
# Which tests `make test` runs. CI adds the slow ones to the same run, whose workers share their launches.
MARKS ?= not slow and not gpu
# The vLLM that `make test-vllm` runs on the CPU, and which of its tests.
VLLM ?= 0.36.0
VLLM_MARKS ?= not gpu
# CI names uv's, which is several times as fast.
INSTALL ?= pip install

BIN := $(VENV)/bin
IN_VENV := VIRTUAL_ENV='$(abspath $(VENV))' PATH='$(abspath $(BIN))':"$$PATH"
PYTEST := $(BIN)/python -m pytest -ra
# Tests in one file share their launches of ranks.
WORKERS := --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
# Those that lean hardest on torch, Triton and transformers.
DEPENDENT_TESTS := $(addprefix tests/, \
	op/test_deterministic.py op/test_selection.py op/test_torch_compile.py parallel/test_agreement.py \
	nn/test_conversion.py nn/test_generation.py nn/test_trainers.py nn/test_fusion.py nn/test_index_loss.py \
	train/test_export.py train/test_own_scripts.py train/test_stored_formats.py trainer/test_updates.py)
# More of them, for which CI has no time on the oldest releases.
MORE ?= tests/nn/test_recomputation.py tests/train/test_export_fidelity.py

.PHONY: demo test test-slow test-long test-gpu test-install test-oldest test-newest test-dependent test-vllm lint format

demo: $(VENV)/train.installed
	OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 2 -m msa_dist train --config launch/recipes/tiny.yaml --output_dir runs/demo \
		--parallel.device cpu

test: $(VENV)/dev.installed
	$(PYTEST) $(WORKERS) -m "$(MARKS)" --durations 15

test-slow: $(VENV)/dev.installed
	$(PYTEST) $(WORKERS) -m "slow and not long and not gpu"

test-long: $(VENV)/dev.installed
	$(PYTEST) $(WORKERS) -m "long and not gpu"

test-gpu: $(VENV)/dev.installed
	$(PYTEST) -m gpu

test-install:
	PYTHON=$(PYTHON) TORCH='$(TORCH)' INSTALL='$(INSTALL)' .ci/test-install

test-oldest:
	$(MAKE) test-dependent VENV=.venv-oldest TORCH=torch==2.11.0 PINS=transformers==5.17.0 JOBS=0

test-newest:
	$(MAKE) test-dependent VENV=.venv-newest TORCH=torch

test-dependent: $(VENV)/dev.installed
	$(PYTEST) $(WORKERS) -m "not slow and not gpu" $(DEPENDENT_TESTS) $(MORE)

test-vllm: .venv-vllm-$(VLLM)/vllm.installed
	.venv-vllm-$(VLLM)/bin/python -m pytest -ra -m "$(VLLM_MARKS)" tests/serving

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/dev.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(VENV)/torch.installed:
	$(PYTHON) -m venv $(VENV)
	$(IN_VENV) $(INSTALL) '$(TORCH)'
# A CUDA build of torch brings its own Triton. A CPU build gets the one that the kernels were measured with.
	$(BIN)/pip show --quiet triton 2> /dev/null || $(IN_VENV) $(INSTALL) triton==3.6.0
	touch $@

$(VENV)/%.installed: $(VENV)/torch.installed pyproject.toml
	$(IN_VENV) $(INSTALL) $(PINS) --editable '.[$*]'
	touch $@

.venv-vllm-%/vllm.installed: pyproject.toml tests/serving/install
	PYTHON=$(PYTHON) TORCH='$(TORCH)' INSTALL='$(INSTALL)' tests/serving/install $(@D) $*
	touch $@
