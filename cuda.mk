# The check for a machine with a GPU. It downloads nothing: it uses $(VENV) if that exists, and
# otherwise the packages of $(PYTHON). Each step's limit keeps the whole within 11 minutes.
GPU_VENV := $(if $(wildcard $(BIN)/python),$(VENV),$(abspath build/gpu-venv))
GPU_PYTHON := $(GPU_VENV)/bin/python
SANITIZER ?= $(firstword $(shell command -v compute-sanitizer) \
	$(or $(CUDA_HOME),/usr/local/cuda)/bin/compute-sanitizer)

.PHONY: gpu-check

gpu-check: export PATH := $(GPU_VENV)/bin:$(PATH)
gpu-check: export NCCL_SOCKET_IFNAME := lo
gpu-check: export FUSEDCOMM_TEST_GPU := 1
gpu-check: | $(GPU_PYTHON)
	$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	timeout 90 $(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation \
		--editable . --config-settings build-dir=build/gpu-check
	$(GPU_PYTHON) -c 'import fusedcomm._cuda'
	@failed=; \
	timeout 330 $(GPU_PYTHON) -m pytest --confcutdir=tests/cuda -rs tests/cuda $(ARGS) \
		|| failed="$$failed tests"; \
	timeout 30 $(GPU_PYTHON) -m pytest --noconftest tests/test_parallel.py \
		|| failed="$$failed data_parallel"; \
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 40 $(SANITIZER) --tool $$tool --error-exitcode 1 \
			--kernel-name kns=fusedcomm $(GPU_PYTHON) -m tests.cuda.kernel_checks \
			|| failed="$$failed $$tool"; \
	done; \
	timeout 120 $(GPU_PYTHON) -m benchmarks.gpu || failed="$$failed benchmark"; \
	test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

# It borrows $(PYTHON)'s packages by path: --system-site-packages would pass over those of a venv.
$(abspath build/gpu-venv)/bin/python:
	paths=$$($(PYTHON) -c 'import sys; print(*sys.path[1:], sep="\n")') \
		&& $(PYTHON) -m venv --without-pip build/gpu-venv \
		&& echo "$$paths" >"$$($@ -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
