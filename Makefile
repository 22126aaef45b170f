# Every target sets up what it needs in $(VENV). A new environment gets the pinned versions; one
# that already exists (`make test VENV=~/envs/mine`) keeps the versions that it has.
VENV ?= .venv
PYTHON ?= python3
ARGS ?=

override VENV := $(abspath $(patsubst ~/%,$(HOME)/%,$(VENV)))
BIN := $(VENV)/bin
BUILD := build/$(notdir $(VENV))-$(firstword $(shell echo '$(VENV)' | cksum))
PIP := $(BIN)/python -m pip install --quiet $$(test -f $(VENV)/fusedcomm-pinned && echo -c constraints.txt)
CPP := $(shell find csrc $(wildcard tests benchmarks) -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
CMAKE_FILES := CMakeLists.txt csrc/cuda/CMakeLists.txt csrc/cuda/optional.cmake
WERROR ?= OFF

.PHONY: train test test-torch soak chaos stress bench install lint format clean

train: install
	$(BIN)/python train.py +strategy=fusedcomm trainer.devices=8 $(ARGS)

# Two files at a time, since tests spend much of theirs waiting. A file keeps its pools of ranks.
test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The suite in an environment of its own: make test-torch TORCH=2.11
test-torch:
	@test -n '$(TORCH)' || { echo 'Name a release, as in: make test-torch TORCH=2.11'; exit 2; }
	test -d build/torch-$(TORCH) || $(PYTHON) -m venv build/torch-$(TORCH)
	build/torch-$(TORCH)/bin/python -m pip install --quiet 'torch==$(TORCH).*'
	$(MAKE) test VENV=build/torch-$(TORCH)

soak: install
	$(BIN)/python -m pytest tests/soak.py -s $(ARGS)

chaos: install
	$(BIN)/python -m benchmarks.chaos $(ARGS)

stress: stress-thread stress-address stress-undefined

# Without address randomisation, which on some kernels leaves a sanitizer no room for its shadow.
stress-%: $(VENV)/fusedcomm-tools
	cmake -S . -B build/$@ --log-level=WARNING -DFUSEDCOMM_PYTHON=OFF -DFUSEDCOMM_SANITIZER=$*
	cmake --build build/$@ --parallel "$$(nproc)" >/dev/null
	$$(setarch -R true 2>/dev/null && echo setarch -R) build/$@/stress

# mpi4py is not among the dev packages, since Lightning starts MPI in every Trainer if it finds it.
bench: install
	$(PIP) mpi4py
	$(BIN)/python -m benchmarks $(ARGS)

install: $(BUILD)/installed-werror-$(WERROR)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	touch $(VENV)/fusedcomm-pinned

$(BUILD)/installed-werror-$(WERROR): pyproject.toml constraints.txt $(CMAKE_FILES) $(filter csrc/%,$(CPP)) $(VENV)/fusedcomm-tools
	$(PIP) --no-build-isolation --editable '.[examples,dev]' \
		--config-settings build-dir=$(BUILD) --config-settings cmake.define.FUSEDCOMM_WERROR=$(WERROR)
	touch $@

# Hydra's parser has no wheel, and without build isolation it is built by this setuptools.
$(VENV)/fusedcomm-tools: constraints.txt | $(BIN)/python
	$(PIP) scikit-build-core nanobind 'setuptools>=70.1' $$(command -v cmake >/dev/null || echo cmake)
	touch $@

export PATH := $(BIN):$(PATH)

include cuda.mk

# clang-tidy leaves out csrc/cuda, whose headers are there only with a CUDA toolkit.
lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	printf '%s\n' $(filter-out csrc/cuda/%,$(filter csrc/%.cpp,$(CPP))) | xargs -P "$$(nproc)" -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)

format: install
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build
