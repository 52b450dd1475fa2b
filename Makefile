PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
# The virtual driver loads PTX, so it cannot take what a newer NVRTC writes.
VIRTUAL_PINS := $(if $(TOPOCOMM_VGPU_SESSION),--constraint tools/vgpu/requirements.txt)
# The NCCL wheel that goes with the shell's $extra, for an environment in which PyTorch does not bring one.
NCCL := nvidia-nccl-cu$${extra\#cuda}
TORCH_CUDA := $(VENV)/torch-cuda
TORCH_VERSIONS ?= 2.8 2.11 2.14 2.16
VLLM := $(VENV)/vllm
C_CORE := $(wildcard topocomm/core/*.h topocomm/core/src/* topocomm/core/binding/* topocomm/core/library/*)
BACK_END := $(wildcard topocomm/integrations/pytorch/native/*)
PACKAGE := pyproject.toml setup.py topocomm.pth $(C_CORE)

.PHONY: bench gpu-check test test-full test-sanitizers test-torch-cuda test-torch-versions test-vllm check venv

# Times all-reduce beside NCCL on this machine's GPUs, or else beside NumPy on host memory.
bench: $(VENV)/installed
	@extra=$$($(BIN)/python -m tools.cuda_extra) && if [ -n "$$extra" ]; then $(INSTALL) -e ".[$$extra]" $(NCCL); fi
	$(BIN)/python -m bench.sweep

# For anyone with real GPUs. It has its own environment, as the virtual GPUs pin another CuPy.
# With TORCH=torch it installs PyTorch too, which is several GB, and tests the back end.
gpu-check:
	$(PYTHON) -m venv --clear $(VENV)/gpu-check
	$(VENV)/gpu-check/bin/pip install --quiet -e . hypothesis pytest pytest-timeout
	@extra=$$($(VENV)/gpu-check/bin/python -m tools.cuda_extra) && if [ -z "$$extra" ]; then \
		echo "NVML finds no GPU here. make test runs the same tests on virtual ones." >&2; exit 2; fi && \
		$(VENV)/gpu-check/bin/pip install --quiet -e ".[$$extra]" $(or $(TORCH),$(NCCL)) $(VIRTUAL_PINS)
	$(VENV)/gpu-check/bin/python -m tools.gpu_check

test: venv
	$(PYTEST)

test-full: venv
	$(PYTEST) -m ""

# The core's tests on the host, in a copy of the project that is compiled with ThreadSanitizer, and then AddressSanitizer.
test-sanitizers: venv
	$(BIN)/python -m tools.sanitizers thread
	$(BIN)/python -m tools.sanitizers address

# PyTorch's CUDA build on virtual GPUs. It installs 5.5 GB, so it has its own environment and is not part of CI.
test-torch-cuda: $(TORCH_CUDA)/installed
	$(TORCH_CUDA)/bin/python -m tools.vgpu --prepare
	$(TORCH_CUDA)/bin/python -m pytest tests/torch_cuda

# The back end's tests on CPU tensors, with each version of PyTorch in an environment of its own, of about 6 GB.
test-torch-versions: $(TORCH_VERSIONS:%=$(VENV)/torch-%/with-topocomm)
	for each in $(TORCH_VERSIONS); do \
		$(VENV)/torch-$$each/bin/python -m topocomm build && $(VENV)/torch-$$each/bin/python -m pytest -m "" tests/pytorch -k "not example" || exit; done

# vLLM's own wheel, on CPU ranks and on virtual GPUs. It installs 10 GB.
test-vllm: $(VLLM)/installed
	$(VLLM)/bin/python -m tools.vgpu --prepare
	$(VLLM)/bin/python -m pytest tests/vllm

check: venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(C_CORE) $(BACK_END)
	$(BIN)/mypy
	$(BIN)/lint-imports

venv: $(VENV)/installed-for-tests
	$(BIN)/python -m topocomm build
	$(BIN)/python -m tools.vgpu --prepare

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(PACKAGE) | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/installed-for-tests: $(PACKAGE) tools/vgpu/requirements.txt | $(BIN)/python
	$(INSTALL) -e ".[dev]" -r tools/vgpu/requirements.txt
	$(INSTALL) torch==2.13.0 accelerate
	touch $@ $(VENV)/installed

$(TORCH_CUDA)/bin/python:
	$(PYTHON) -m venv $(TORCH_CUDA)

# PyTorch pins another NCCL, and the stand-in must be built with that one's header to have every function it imports.
$(TORCH_CUDA)/installed: $(PACKAGE) tools/vgpu/requirements.txt | $(TORCH_CUDA)/bin/python
	grep -v '^nvidia-nccl' tools/vgpu/requirements.txt > $(TORCH_CUDA)/requirements.txt
	$(TORCH_CUDA)/bin/python -m pip install --quiet --disable-pip-version-check torch==2.14.1 -e . \
		hypothesis "ml_dtypes<0.7" pytest pytest-timeout -r $(TORCH_CUDA)/requirements.txt
	touch $@

$(VENV)/torch-%/with-topocomm: $(PACKAGE)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check "torch==$*.*" -e . \
		accelerate hypothesis "ml_dtypes<0.7" pytest pytest-timeout
	touch $@

$(VLLM)/installed: $(PACKAGE) tools/vgpu/requirements.txt
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python -m pip install --quiet --disable-pip-version-check vllm==0.36.0 -e . hypothesis pytest pytest-timeout
	grep -v '^nvidia-nccl' tools/vgpu/requirements.txt > $(VLLM)/requirements.txt
	$(VLLM)/bin/python -m pip install --quiet --disable-pip-version-check -r $(VLLM)/requirements.txt
	touch $@
