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
WERROR ?= OFF

.PHONY: train test bench install lint format clean

train: install
	$(BIN)/python train.py +strategy=fusedcomm trainer.devices=8 $(ARGS)

test: install
	$(BIN)/python -m pytest $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

install: $(BUILD)/installed-werror-$(WERROR)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	touch $(VENV)/fusedcomm-pinned

$(BUILD)/installed-werror-$(WERROR): pyproject.toml constraints.txt CMakeLists.txt $(filter csrc/%,$(CPP)) $(VENV)/fusedcomm-tools
	$(PIP) --no-build-isolation --editable '.[examples,dev]' \
		--config-settings build-dir=$(BUILD) --config-settings cmake.define.FUSEDCOMM_WERROR=$(WERROR)
	touch $@

$(VENV)/fusedcomm-tools: constraints.txt | $(BIN)/python
	$(PIP) scikit-build-core nanobind $$(command -v cmake >/dev/null || echo cmake)
	touch $@

export PATH := $(BIN):$(PATH)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	printf '%s\n' $(filter csrc/%.cpp,$(CPP)) | xargs -P "$$(nproc)" -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)

format: install
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build
