PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --no-compile
# pip would compile on one core. A few packages ship files that are not meant to compile.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true

CONDA ?= $(firstword $(shell for name in micromamba mamba conda; do command -v $$name || true; done))

.PHONY: setup demo test tools test-models lint chaos bench gpu-check

setup: .venv/.dev

demo: .venv/.runtime
	$(BIN)/vitrail demo

test: .venv/.dev
	$(BIN)/python -m pytest $(ARGS)

# MinIO and docker-compose, for the tests that need them. It needs no root.
tools: .tools/bin/minio

.tools/bin/minio:
	$(if $(CONDA),,$(error Install micromamba or conda first, or put MinIO's `minio` on your PATH))
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.tools" --override-channels --channel conda-forge minio-server docker-compose

# The public weights that some tests read, into the Hugging Face cache.
test-models: .venv/.dev
	$(BIN)/hf download google/vit-base-patch16-224 --include '*.json' --include '*.safetensors' --quiet

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy vitrail
	$(BIN)/lint-imports --no-cache
	$(BIN)/deptry cluster jobs model pipeline vitrail

chaos: .venv/.dev
	$(BIN)/python -m pytest -m chaos $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# For a machine that has torch and timm already: it installs nothing.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time takes a few minutes, most of them for torch."
	$(INSTALL) --quiet --constraint constraints.txt --editable .
	@$(COMPILE)
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, with the development tools. The first time takes a few minutes."
	$(INSTALL) --quiet --constraint constraints.txt --editable '.[dev]'
	@$(COMPILE)
	@touch $@ .venv/.runtime
