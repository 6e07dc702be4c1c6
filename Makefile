PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := convert format loader native

.PHONY: lint

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/view/llama_convert
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/view/llama_convert/$$package; done
	$(BIN)/mypy
	PYTHONPATH=build/view $(BIN)/lint-imports
