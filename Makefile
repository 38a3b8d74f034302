PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
          print(*sum(extras.values(), []), sep="\n")
export SKYOLO_OFFLINE := 1

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.runtime
	$(BIN)/python -m skyolo demo

test: $(VENV)/.extras
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.extras .venv-peers/.installed
	$(BIN)/python -m benchmarks --peers .venv-peers/bin/python $(ARGS)

# Installs nothing, so that it also runs on an offline machine that brings its own PyTorch.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(VENV)/.runtime: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements.txt
	touch $@

$(VENV)/.extras: $(VENV)/.runtime pyproject.toml
	$(BIN)/python -c '$(EXTRAS)' > $(VENV)/extras.txt
	$(BIN)/python -m pip install --quiet -r requirements.txt -r $(VENV)/extras.txt
	touch $@

.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r benchmarks/peers.txt
	touch $@
