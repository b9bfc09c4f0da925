# Each target makes the environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PEER := .peer/bin
# Tests wait for timeouts too, so there are more runners than cores. A file's tests may share a pool.
# OpenMP's threads would otherwise spin while they wait for a core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 3 --dist loadfile --no-loadscope-reorder --ignore tests/parity

.PHONY: demo test test-full lint docs reference soak soak-pyg parity bench memory stalls gpu

demo: .venv/installed
	$(BIN)/python -m stress demo

test: .venv/installed
	$(PYTEST) -m "not slow"

test-full: .venv/installed
	HYPOTHESIS_PROFILE=full $(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Writes docs/reference.md and docs/commands.md. A test fails when they are stale.
reference: .venv/installed
	$(BIN)/python docs/site/generate.py

# Such as: make soak ARGS="--duration 2h --data graph.pt"
soak: .venv/installed
	$(BIN)/python -m stress soak $(ARGS)

stalls: .venv/installed
	$(BIN)/python -m stress stalls

# It uses the PYTHON that you train with, whose torch fits your driver.
gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU: name a Python whose torch does, as in make gpu PYTHON=...')"
	$(PYTHON) -m pip install -q -e . pytest pytest-timeout hypothesis
	$(PYTHON) -m pytest -q tests/loaders/test_cuda.py
	$(PYTHON) -m stress gpu $(ARGS)

# The real NeighborLoader needs pyg-lib or torch-sparse, which micromamba gets from conda-forge.
parity: .peer/installed
	$(PEER)/python -c "import pyg_lib, torch_sparse"
	OMP_WAIT_POLICY=passive $(PEER)/python -m pytest -q tests/parity

soak-pyg: .peer/installed
	$(PEER)/python -m stress soak --loader pyg $(ARGS)

bench: .peer/installed
	$(PEER)/python -m stress bench $(ARGS)

memory: .peer/installed
	$(PEER)/python -m stress memory $(ARGS)

# The ends of the ranges in pyproject.toml. Both need micromamba, and download about 1 GB.
.PHONY: test-oldest test-newest
PLATFORM_TESTS ?= tests/compat tests/loaders tests/features tests/graph tests/pool/worker tests/releases \
	tests/platforms tests/engine/test_fault_matrix.py

test-oldest test-newest: test-%: .%/installed
	OMP_WAIT_POLICY=passive .$*/bin/python -m pytest -q -n 3 --dist loadfile -m "not slow" \
		$(PLATFORM_TESTS) $(ARGS)

# Python compiles what it imports, which is far less than pip would, and must be allowed to keep it.
unexport PYTHONDONTWRITEBYTECODE

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -r requirements-dev.txt -e .
	touch $@

.peer/installed: pyproject.toml
	@test -x $(PEER)/python || command -v micromamba >/dev/null || \
		{ echo "The comparison with pyg-lib needs micromamba, which is not on the PATH." >&2; exit 1; }
	test -x $(PEER)/python || micromamba create -y -q -p ./.peer -c conda-forge python=3.11 \
		'pyg-lib=0.4.0=cpu*' 'pytorch=2.7.1=cpu*' pytorch_sparse pip scipy
	$(PEER)/python -m pip install -q --no-compile torch_geometric==2.8.1 pytorch-frame==0.3.0 duckdb pytest pytest-timeout hypothesis -e .
	touch $@

# Each `name>=lowest,<highest` of pyproject.toml becomes `name==lowest`.
LOWEST = $(shell sed -nE '/"torch>/d; s/^ +"([a-z_]+)>=([0-9.]+),<.*/\1==\2/p' pyproject.toml)
TEST_TOOLS := pytest pytest-timeout pytest-xdist hypothesis scipy pytorch-frame accelerate duckdb lightning h5py omegaconf

.oldest/installed: pyproject.toml
	test -x .oldest/bin/python || micromamba create -y -q -p ./.oldest -c conda-forge python=3.10 \
		'pytorch=2.1.0=cpu_generic*' numpy=1.26 pip
	.oldest/bin/python -m pip install -q --no-compile 'torch<2.2' $(LOWEST) $(TEST_TOOLS) -e .
	touch $@

.newest/installed: pyproject.toml
	test -x .newest/bin/python || micromamba create -y -q -p ./.newest -c conda-forge python=3.14 \
		'pytorch=*=cpu_generic*' pip
	.newest/bin/python -m pip install -q --no-compile $(TEST_TOOLS) -e .
	touch $@
