# Every target but gpu-check sets up what it needs in $(VENV). Use another Python with: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Packages are installed without bytecode, so each process that a test starts would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-lowest lint bench docs gpu-compile gpu-check

demo: $(VENV)/.plot
	mkdir -p output && cd output && "$(abspath $(BIN))/python" ../examples/lynx_and_hare.py

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

# The tests that take longest, kept apart so that `make test` stays under ten minutes on two cores. Those not marked
# `compiled` hardly run the programs that they must compile, so LLVM does not optimise those.
test-slow: $(VENV)/.dev
	XLA_FLAGS="$(XLA_FLAGS) --xla_backend_optimization_level=0" $(PYTEST) -m "slow and not compiled" --dist load
	$(PYTEST) -m "slow and compiled" --dist load

# Tests that reach each dependency, with every lower bound in pyproject.toml as the exact version.
LOWEST = .venv-lowest
test-lowest: $(LOWEST)/.installed
	$(subst $(BIN),$(LOWEST)/bin,$(PYTEST)) -m "not slow" tests/core/test_solve.py tests/host/test_checkpoints.py \
	    tests/problem/test_data_types.py tests/scipy tests/solvers/test_jaxopt.py tests/test_export.py \
	    --deselect tests/test_export.py::test_every_compiled_solver_lowers_for_cuda_and_tpu \
	    tests/fitting/test_uncertainty.py tests/interpreter --ignore tests/interpreter/test_modes.py \
	    tests/solvers/test_toolbox.py::test_a_line_search_of_optax_on_complex_unknowns

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -o '[a-z-]*>=[0-9.]*' pyproject.toml | sed -n 's/^\([a-z].*\)>=/\1==/p' > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --constraint $(LOWEST)/pins.txt \
	    --editable ".[jaxopt,checkpoint,plot,export]" hypothesis pandas pytest pytest-xdist
	touch $@

# Tests and times this machine's GPU within eight minutes. It installs nothing, so PYTHON must have JAX for the card.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# Compiles the real programs for an H100, with no GPU. It needs Python 3.12 or later, and 700 MB of NVIDIA's tools.
# Counts of kernels depend on XLA's version, so that is fixed.
CUDA = .venv-cuda
CUDA_JAX ?= 0.12.1
gpu-compile: $(CUDA)/.installed-$(CUDA_JAX)
	JAX_PLATFORMS=cpu $(CUDA)/bin/python -m benchmarks.gpu_compile $(ARGS)

$(CUDA)/.installed-$(CUDA_JAX): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "gpu-compile needs Python 3.12 or later: pass PYTHON=<path> to make")'
	$(PYTHON) -m venv --clear $(CUDA)
	$(CUDA)/bin/python -m pip install --quiet --no-compile --editable . jax==$(CUDA_JAX) jaxlib==$(CUDA_JAX)
	$(CUDA)/bin/python -m pip install --quiet --no-compile --no-deps jax-cuda13-pjrt==$(CUDA_JAX) \
	    jax-cuda13-plugin==$(CUDA_JAX) "nvidia-cuda-nvcc==13.*" "nvidia-nvvm==13.*"
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# make bench ARGS="small batch" runs some workloads; ARGS=--record also rewrites the figures in docs/.
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "optcompile needs Python 3.11 or later: pass PYTHON=<path> to make")'
	$(PYTHON) -m venv $(VENV)

# The name after the dot is the extra to install.
$(VENV)/.plot $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
