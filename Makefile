# The interpreter that .python-version names, or python3 if it is not installed. PYTHON=... overrides it.
DEFAULT_PYTHON := python$(shell cat .python-version 2>/dev/null)
PYTHON ?= $(shell $(DEFAULT_PYTHON) -c '' 2>/dev/null && echo $(DEFAULT_PYTHON) || echo python3)
# Arguments of `pip install` that select a torch build, such as TORCH="torch==2.11.*". If empty, a machine without an
# NVIDIA driver installs from TORCH_CPU_INDEX if that responds within 5 s, and any other from pip's default index.
TORCH ?=
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
NVIDIA_DRIVER ?= $(or $(wildcard /proc/driver/nvidia/version),$(shell command -v nvidia-smi))
# To benchmark spconv on a GPU, name one of its CUDA builds, such as SPCONV=spconv-cu126.
SPCONV ?= spconv
SUITE ?= backbone
BIN := .venv/bin

.PHONY: demo test slow sanitize oracles benchmark gpu-check

demo: .venv/installed
	$(BIN)/lidarpan simulate --out results/street.bin
	$(BIN)/lidarpan infer results/street.bin --out results

test: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal --ignore tests/oracles

# Every model overfits and runs at full size, and training survives kills and 2,000 steps.
slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow --numprocesses auto --maxprocesses 4 --dist worksteal

# Installs nothing: it runs in .venv if that exists, and otherwise with PYTHON. ARGS="--data DIR" selects real scans.
gpu-check:
	PYTHONPATH=ops:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# Needs a GPU and NVIDIA's compute-sanitizer. Without torch's cache of memory, each tensor has bounds of its own.
sanitize: .venv/installed-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(BIN)/pytest -q tests/ops -k "triton and not replay"

# Each oracle has its own environment, because it pins old libraries or has no wheels for a current Python.
oracles: .venv/installed-dev .venv-nuscenes/installed .venv-waymo/installed .venv-spconv/installed
	$(BIN)/pytest -q tests/oracles
	.venv-spconv/bin/pytest -q tests/ops -k spconv

# Runs a suite with spconv as a peer, such as `make benchmark SUITE=backbone ARGS="--data DIR --json rows.json"`.
benchmark: .venv-spconv/installed
	.venv-spconv/bin/python benchmarks/run.py $(SUITE) $(ARGS)

# $(call create_venv,INTERPRETER,DIRECTORY) replaces an environment that another Python version created.
define create_venv
$(1) -m venv $$(test "$$($(1) -V)" = "$$($(2)/bin/python -V 2>/dev/null)" || echo --clear) $(2)
endef

# $(call install_torch,DIRECTORY). If it installs nothing, pip resolves torch later, as a dependency of lidarpan.
# The alarm also limits name resolution, which a socket timeout does not.
PROBE_URL := import signal, sys, urllib.request; signal.alarm(5); urllib.request.urlopen(sys.argv[1])
define install_torch
$(if $(TORCH),$(1)/bin/pip install --quiet $(TORCH),$(if $(NVIDIA_DRIVER),,@\
	{ $(1)/bin/python -c '$(PROBE_URL)' $(TORCH_CPU_INDEX)/torch/; } 2>/dev/null \
	&& $(1)/bin/pip install --quiet torch --index-url $(TORCH_CPU_INDEX) \
	|| echo "No CPU build of torch is available from $(TORCH_CPU_INDEX); using pip's default index."))
endef

.venv/installed: pyproject.toml setup.py
	$(call create_venv,$(PYTHON),.venv)
	$(call install_torch,.venv)
	$(BIN)/pip install --quiet --editable .
	touch $@

# timm needs torchvision, whose build must match that of torch.
.venv/installed-dev: .venv/installed
	if $(BIN)/pip show torch | grep -q '^Version: .*+cpu'; then \
		$(BIN)/pip install --quiet torchvision --index-url $(TORCH_CPU_INDEX); fi
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# Without PYENV_VERSION, pyenv's shims run only the version in .python-version.
ORACLE_PYTHON ?= PYENV_VERSION=3.11 python3.11
SPCONV_PYTHON ?= PYENV_VERSION=3.13 python3.13

# The import fails the build if spconv is unusable, which its tests would report only as a skip.
.venv-spconv/installed: pyproject.toml setup.py
	$(call create_venv,$(SPCONV_PYTHON),.venv-spconv)
	$(call install_torch,.venv-spconv)
	.venv-spconv/bin/pip install --quiet --editable ".[dev]" $(SPCONV)
	.venv-spconv/bin/python -c "import spconv.pytorch"
	touch $@

.venv-%/installed: tests/oracles/%.txt
	$(call create_venv,$(ORACLE_PYTHON),.venv-$*)
	.venv-$*/bin/pip install --quiet --requirement $<
	touch $@
