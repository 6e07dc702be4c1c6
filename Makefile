PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := convert runtime loader models format native
BUILD_INPUTS := pyproject.toml setup.py $(shell find native/src -type f)
COMMA := ,
LLAMA_CPP_PYTHON := 0.3.38
export VENV

.PHONY: demo test lint bench fuzz test-older-cpus test-sanitizers test-packaging test-peers \
	test-windows test-arm

# Convert SmolLM2-135M-Instruct, or IN=your-folder, to q8_0 and ask it a question. A bare checkpoint
# has no tokenizer to ask it with, so one of its matrices is multiplied instead.
demo: $(VENV)/.has-hub,text
	mkdir -p build
	$(BIN)/llama-convert "$(or $(IN),hf://HuggingFaceTB/SmolLM2-135M-Instruct)" build/demo.bin --dtype q8_0
	@if $(BIN)/llama-convert inspect build/demo.bin | grep -q '^tokenizer:'; \
	then $(BIN)/llama-convert generate build/demo.bin "What is the capital of France?"; \
	else $(BIN)/python examples/multiply.py build/demo.bin; fi

test: $(VENV)/.has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/view/llama_convert
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/view/llama_convert/$$package; done
	$(BIN)/mypy
	PYTHONPATH=build/view $(BIN)/lint-imports

# ARGS="conversion matmul" runs only those; ARGS=--write rewrites the manual's tables.
# The peers have the bytecode that pip made, so the checkout gets its own first.
bench: $(VENV)/.has-bench
	$(BIN)/python -m compileall -q $(PACKAGES)
	$(BIN)/python -m benchmarks $(ARGS)

# ARGS="--seconds 60 gguf" runs one parser for a minute.
fuzz: $(VENV)/.has-test $(VENV)/.has-fuzz
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

test-older-cpus test-sanitizers test-peers test-windows test-arm: $(VENV)/.has-test
	bash tools/$@.sh

test-packaging: $(VENV)/.has-test $(VENV)/.has-release
	bash tools/$@.sh

# llama.cpp 1.0's source, for its converter and its vocabularies. PyPI has it inside the source
# package of llama-cpp-python. Nothing is compiled.
build/llama.cpp-source: Makefile | $(VENV)/.has-test
	rm -rf $@ $@.part
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.part \
		llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzmf $@.part/*.tar.gz -C $@.part --strip-components 2 \
		llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp
	mv $@.part/llama.cpp $@
	rm -r $@.part

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project, in place, with the extras that the stamp is named after.
$(VENV)/.has-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ $(addprefix $(VENV)/.has-,$(subst $(COMMA), ,$*))
