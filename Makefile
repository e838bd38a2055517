# `make demo` and `make test` set up all they need. MEGATRON picks another release for any target.
MEGATRON ?= 0.21.0
UV ?= .venv-uv/bin/uv

# Release: Python, torch, and the torch_npu wheel that the NPU code is tested against, if any.
# torch_npu has no build for Python 3.15, and the older releases come with Ascend's older Pythons.
STACK_0.12.1 := 3.10 2.7.1 2.7.1
STACK_0.16.1 := 3.11 2.13.0
STACK_0.19.0 := 3.12 2.13.0
STACK_0.21.0 := 3.14 2.13.0 2.13.0
STACK := $(or $(STACK_$(MEGATRON)),$(error MEGATRON must be 0.12.1, 0.16.1, 0.19.0 or 0.21.0))
PYTHON := $(word 1,$(STACK))
TORCH := $(word 2,$(STACK))
TORCH_NPU := $(if $(filter Linux,$(shell uname)),$(word 3,$(STACK)))

VENV := .venv$(if $(filter-out 0.21.0,$(MEGATRON)),-$(MEGATRON))
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(VENV)
READY := $(VENV)/.ready
TEST_READY := $(READY) $(if $(TORCH_NPU),$(VENV)/torch_npu_wheel/.ready) $(VENV)/.hf-ready \
	$(if $(filter 0.16.1,$(MEGATRON)),$(VENV)/verl_packages/.ready)
PYTEST := $(VENV)/bin/pytest -q --numprocesses 2 --dist loadfile

export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Every rank would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-dist-train demo-npu-emulator test test-slow test-long test-lane test-between test-newest test-cuda lint docs setup

demo: $(READY)
	$(VENV)/bin/mindspeed-ext demo $(if $(value TEXT),"$$TEXT")

demo-dist-train: $(READY)
	sh examples/dist_train.sh

demo-npu-emulator: $(READY) $(VENV)/torch_npu_wheel/.ready
	$(VENV)/bin/python -m tests.npu_emulator.demo

test: $(TEST_READY)
	$(PYTEST) -m "not slow"

test-slow: $(TEST_READY)
	$(PYTEST) -m "slow and not long" -k "not ray_actors"
	$(VENV)/bin/pytest -q tests/test_worker.py -k ray_actors  # alone: Ray's start has a time limit

test-long: $(TEST_READY)
	$(PYTEST) -m "slow and long"

test-lane: $(TEST_READY)
	$(PYTEST) -m "lane and not slow"

# Another release's wheel, in front of the one in MEGATRON's environment.
test-between: $(READY)
	$(INSTALL) --no-deps --target $(VENV)/between/$(RELEASE) \
		megatron-core==$(or $(RELEASE),$(error name a RELEASE, such as 0.17.1))
	PYTHONPATH=$(CURDIR)/$(VENV)/between/$(RELEASE) $(PYTEST) -m smoke

# What `pip install .` gives today, on the newest Python: nothing is pinned.
test-newest: | $(filter .venv-uv/%,$(UV))
	PYENV_VERSION=3.15 $(UV) venv --quiet --clear --python 3.15 .venv-newest
	$(UV) pip install --quiet --python .venv-newest .
	$(UV) pip install --quiet --python .venv-newest hypothesis pytest pytest-xdist
	.venv-newest/bin/mindspeed-ext doctor
	.venv-newest/bin/pytest -q --numprocesses 2 --dist loadfile -m smoke

test-cuda: $(READY)
	MINDSPEED_EXT_DEVICE=cuda $(PYTEST) tests/ops/cuda tests/cuda

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(TEST_READY)
	$(VENV)/bin/python -m tests.docs.tables

setup: $(TEST_READY)

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv==0.14.1

$(READY): requirements/dev.txt pyproject.toml | $(filter .venv-uv/%,$(UV))
	@echo "Setting up $(VENV): Python $(PYTHON), torch $(TORCH), megatron-core $(MEGATRON)"
	PYENV_VERSION=$(PYTHON) $(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	$(INSTALL) -r requirements/dev.txt torch==$(TORCH)
	$(INSTALL) --no-deps megatron-core==$(MEGATRON) --editable .
	touch $@

$(VENV)/.hf-ready: requirements/hf.txt | $(READY)
	$(INSTALL) -r requirements/dev.txt -r requirements/hf.txt torch==$(TORCH)
	touch $@

# On the one release that verl's mbridge imports on, and apart from the other packages.
$(VENV)/verl_packages/.ready: requirements/verl.txt | $(READY)
	$(INSTALL) --no-deps --target $(@D) -r requirements/verl.txt
	touch $@

# Outside site-packages, where it would claim the device and, without CANN, break `import torch`.
$(VENV)/torch_npu_wheel/.ready: | $(READY)
	$(INSTALL) --no-deps --target $(@D) torch-npu==$(TORCH_NPU)
	touch $@
