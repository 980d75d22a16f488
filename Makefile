PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt $(PIP_OPTIONS)
# What installs everything but torch. CI names a quicker one.
INSTALL := $(PIP)
TE_VERSION := 2.18.0
TE := .venv/transformer-engine/transformer_engine-$(TE_VERSION).dist-info
AXE_VERSION := 4.14.1
# Without npm, the tests that need axe-core are skipped.
AXE := $(if $(shell command -v npm),.venv/axe-core/$(AXE_VERSION))

.PHONY: demo quick test test-all lint benchmarks gpu

demo: .venv/installed
	$(BIN)/numscope demo $(ARGS)

# Three workers on two cores, as many tests wait for a server or a browser.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder

quick: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -m quick $(ARGS)

test: .venv/installed-for-tests $(TE) $(AXE)
	$(PYTEST) -m "not thorough" $(ARGS)

test-all: .venv/installed-for-tests $(TE) $(AXE)
	$(PYTEST) $(ARGS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/installed-for-tests
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, and runs on the machine's own Python, torch and Triton.
gpu:
	$(PYTHON) -m benchmarks.gpu
	$(PYTHON) -m pytest -m "gpu or triton" $(GPU_WORKERS) $(GPU_TESTS) $(ARGS)
	$(if $(HAS_TE),$(PYTHON) -m pytest $(TE_TESTS) $(ARGS))

GPU_TESTS := tests/capture/test_on_gpu.py tests/kernels/test_backends_agree.py \
	tests/kernels/test_element_formats.py tests/kernels/test_recipes.py \
	tests/kernels/test_self_check.py tests/kernels/test_summaries.py \
	tests/kernels/test_fused.py tests/kernels/test_extremes.py tests/health/test_watch_waits.py
# With a GPU and a real TransformerEngine, these run on its compiled extension.
TE_TESTS := tests/stacks/test_te_layers.py tests/stacks/test_megatron_layers.py
HAS_TE = $(shell $(PYTHON) -c "import transformer_engine; print(1)" 2>/dev/null)
# Most of the time goes into building kernels, which processes can do side by side.
GPU_WORKERS = $(shell $(PYTHON) -c "import xdist; print('-n 8')" 2>/dev/null)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) torch
	$(INSTALL) --editable .
	touch $@

# DeepSpeed, a test oracle, would else look for a GPU and a compiler while it installs.
.venv/installed-for-tests: .venv/installed
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(INSTALL) --editable ".[test]"
	touch $@

# TransformerEngine's Python, for tests/te_on_cpu.py. It has a folder of its own, because Megatron
# and transformers would find it in site-packages and fail on its missing CUDA libraries.
$(TE): | $(BIN)/python
	rm -rf $(@D)
	$(PIP) --no-deps --no-compile --target $(@D) transformer-engine==$(TE_VERSION)

# It checks the dashboard's accessibility, and its makers publish it only on npm.
.venv/axe-core/$(AXE_VERSION): | $(BIN)/python
	npm install --prefix $(@D) --no-save --no-audit --no-fund --ignore-scripts axe-core@$(AXE_VERSION)
	touch $@
