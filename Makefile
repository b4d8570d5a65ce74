# Asked outside the checkout, where pyenv does not insist on the version in .python-version.
DEFAULT_PYTHON = $(shell cd / && python3 -c 'import sys; print(sys.executable)')
# onnxruntime has no build for Python 3.15 yet, so the version in .python-version is preferred where it exists.
PYTHON ?= $(or $(shell python$$(cat .python-version) -c 'import sys; print(sys.executable)' 2>/dev/null),$(DEFAULT_PYTHON))
VENV := .venv/bin/python
PYTEST := OMP_NUM_THREADS=1 $(VENV) -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadgroup

.PHONY: install demo test test-slow test-all lint benchmark report docs gpu-check wheel

install: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard csrc/*.h csrc/*.py csrc/*/*.h csrc/*/*.cpp csrc/*/*.cu*)
	test -x $(VENV) || $(PYTHON) -m venv .venv
	$(VENV) -m pip install -e ".[dev]"
	touch $@

demo: install
	$(VENV) -m diffperf.train --fused

test: install
	$(PYTEST) -m "not slow"

# Sanitizers, GPU compilers, packaging, downloads, torch.compile and huge cases.
test-slow: install
	$(PYTEST) -m slow

test-all: test test-slow

lint: install
	$(VENV) -m ruff check .
	$(VENV) -m ruff format --check .
	$(VENV) -m mypy

# Measures again, and rewrites the docs' tables. With ARGS="-k steps" it replaces those rows alone.
benchmark: install
	CUDA_VISIBLE_DEVICES= $(VENV) -m pytest benchmarks --benchmark-only --full --record=benchmarks/results $(ARGS)
	$(VENV) -m benchmarks.report

report: install
	$(VENV) -m benchmarks.report

docs: install
	$(VENV) -m docs.generate_api

# A manylinux wheel in dist/, with the C++ and CUDA kernels.
wheel:
	PYTHON=$(PYTHON) .ci/wheel

# Uses the default Python, which has torch on a GPU image. It installs nothing and needs no network.
gpu-check:
	$(if $(filter file,$(origin PYTHON)),$(DEFAULT_PYTHON),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
