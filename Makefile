# Every target sets up what it needs in $(VENV). A new environment gets the pinned versions; one
# that already exists (`make test VENV=~/envs/mine`) keeps the versions that it has.
VENV ?= .venv
PYTHON ?= python3
ARGS ?=

override VENV := $(abspath $(patsubst ~/%,$(HOME)/%,$(VENV)))
BIN := $(VENV)/bin
BUILD := build/$(notdir $(VENV))-$(firstword $(shell echo '$(VENV)' | cksum))
PINS := $$(test -f $(VENV)/fusedcomm-pinned && echo -c constraints.txt)
PIP := $(BIN)/python -m pip install $(PINS)
CPP := $(shell find csrc $(wildcard tests benchmarks) -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
CMAKE_FILES := CMakeLists.txt csrc/cuda/CMakeLists.txt csrc/cuda/optional.cmake
WERROR ?= OFF
# The kernels are compiled for this machine's cards, and not at all if it has none.
CUDAARCHS ?= $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| sed -n 's/^\([0-9]*\)\.\([0-9]\)$$/\1\2/p' | sort -un | paste -sd ';')
CUDAARCHS := $(CUDAARCHS)
NATIVE := $(BUILD)/compiled

# Shows what a command has printed only if it fails.
QUIETLY := >$(VENV)/fusedcomm.log 2>&1 || { cat $(VENV)/fusedcomm.log; exit 1; }

.PHONY: train test test-slow test-torch test-hydra soak manual-check chaos stress bench wheel install lint format clean FORCE
.NOTPARALLEL:

train: $(VENV)/fusedcomm-train $(NATIVE)
	@echo 'Starting the ranks, each of which first imports torch and Lightning:'
	$(BIN)/python train.py +strategy=fusedcomm trainer.devices=8 $(ARGS)

# Three files at a time, since tests spend much of theirs waiting. A file keeps its pools of ranks.
test: install
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder -m 'not slow' $(ARGS)

test-slow: install
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow $(ARGS)

# The suite in an environment of its own: make test-torch TORCH=2.11
test-torch:
	@test -n '$(TORCH)' || { echo 'Name a release, as in: make test-torch TORCH=2.11'; exit 2; }
	test -d build/torch-$(TORCH) || $(PYTHON) -m venv build/torch-$(TORCH)
	build/torch-$(TORCH)/bin/python -m pip install --quiet 'torch==$(TORCH).*'
	$(MAKE) test test-slow VENV=build/torch-$(TORCH)

# The tests of the config group, with another Hydra ahead of the installed one.
HYDRA ?= 1.4.0rc3
test-hydra: install
	test -d build/hydra-$(HYDRA) || $(BIN)/python -m pip install --quiet --no-build-isolation \
		--target build/hydra-$(HYDRA) 'hydra-core==$(HYDRA)'
	PYTHONPATH=$(CURDIR)/build/hydra-$(HYDRA) $(BIN)/python -m pytest tests/lightning/test_hydra.py $(ARGS)

soak: install
	$(BIN)/python -m pytest tests/soak.py -s $(ARGS)

# Without the suite's settings, so that each command meets what a user's would.
manual-check: install
	$(BIN)/python -m pytest --noconftest tests/manual.py -s -rs $(ARGS)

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
	@$(PIP) mpi4py ninja $(QUIETLY)
	@test -d build/impi || $(PIP) --no-deps --prefix build/impi 'impi-rt; platform_machine == "x86_64"' $(QUIETLY)
	@test -d build/deepspeed || $(PIP) --no-deps --target build/deepspeed deepspeed $(QUIETLY)
	$$(test -d build/impi && echo env I_MPI_ROOT=$(CURDIR)/build/impi) PYTHONPATH=$(CURDIR)/build/deepspeed \
		$(BIN)/python -m benchmarks $(ARGS)

# By way of the sdist, so that the wheel holds nothing that the sdist lacks.
wheel: $(VENV)/fusedcomm-tools
	@echo 'Installing the tools that build and check a wheel'
	@$(PIP) abi3audit auditwheel build patchelf $(QUIETLY)
	@echo 'Compiling fusedcomm, with kernels for every generation of GPU (a few minutes)'
	@rm -rf build/wheel dist/fusedcomm-*
	@FUSEDCOMM_RELEASE=1 $(BIN)/python -m build --no-isolation --outdir build/wheel \
		--config-setting cmake.define.FUSEDCOMM_WERROR=$(WERROR) $(QUIETLY)
	$(BIN)/abi3audit --strict build/wheel/*.whl
	$(BIN)/auditwheel repair --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

install: $(VENV)/fusedcomm-dev $(NATIVE)

$(BIN)/python:
	@echo 'Creating an environment in $(VENV)'
	@$(PYTHON) -m venv $(VENV)
	@touch $(VENV)/fusedcomm-pinned

# Hydra's parser has no wheel, and without build isolation it is built by this setuptools.
$(VENV)/fusedcomm-tools: constraints.txt | $(BIN)/python
	@echo 'Installing the build tools'
	@$(PIP) scikit-build-core 'nanobind>=3,<4' 'setuptools>=70.1' \
		$$(command -v cmake >/dev/null || echo cmake) $(QUIETLY)
	@touch $@

# Prints what the package and the named extras require. scikit-build-core brings tomli where needed.
define REQUIREMENTS
import sys
toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")
project = toml.load(open("pyproject.toml", "rb"))["project"]
extras = (project["optional-dependencies"][name] for name in sys.argv[1:])
print(*sum(extras, project["dependencies"]), sep="\n")
endef

$(VENV)/fusedcomm-train: EXTRAS := train
$(VENV)/fusedcomm-train: WHAT := torch, Lightning, Hydra and scikit-learn
$(VENV)/fusedcomm-dev: EXTRAS := train examples dev
$(VENV)/fusedcomm-dev: WHAT := what the tests, linters and examples need
$(VENV)/fusedcomm-train $(VENV)/fusedcomm-dev: export REQUIREMENTS := $(REQUIREMENTS)
$(VENV)/fusedcomm-train $(VENV)/fusedcomm-dev: pyproject.toml $(VENV)/fusedcomm-tools
	@echo 'Installing $(WHAT) (progress: $(VENV)/fusedcomm.log)'
	@$(BIN)/python -c "$$REQUIREMENTS" $(EXTRAS) >$@.txt
	@$(PIP) --no-build-isolation --requirement $@.txt $(QUIETLY)
	@touch $(VENV)/fusedcomm-train $@

$(NATIVE): pyproject.toml $(CMAKE_FILES) $(filter csrc/%,$(CPP)) $(BUILD)/settings $(VENV)/fusedcomm-tools
	@echo 'Compiling fusedcomm, $(if $(CUDAARCHS),with CUDA kernels for $(CUDAARCHS) if nvcc is found,for the CPU alone: no GPU was found)'
	@CUDAARCHS='$(CUDAARCHS)' $(PIP) --no-build-isolation --no-deps --editable . \
		--config-settings build-dir=$(BUILD) --config-settings cmake.define.FUSEDCOMM_WERROR=$(WERROR) \
		--config-settings cmake.define.FUSEDCOMM_CUDA=$(if $(CUDAARCHS),ON,OFF) $(QUIETLY)
	@touch $@

# Rewritten only when they change, which is then a reason to compile.
$(BUILD)/settings: FORCE
	@mkdir -p $(@D)
	@echo '$(WERROR) $(CUDAARCHS)' | cmp -s - $@ || echo '$(WERROR) $(CUDAARCHS)' >$@

export PATH := $(BIN):$(PATH)

include cuda.mk

# clang-tidy needs a command for each file, and the installed build compiles them together. It
# leaves out csrc/cuda, whose headers are there only with a CUDA toolkit.
lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	cmake -S . -B $(BUILD)-lint --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DFUSEDCOMM_CUDA=OFF \
		-DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	printf '%s\n' $(filter-out csrc/cuda/%,$(filter csrc/%.cpp,$(CPP))) | xargs -P "$$(nproc)" -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)-lint

format: install
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build
