PYTHON ?= python3
WORKERS := 2
VENV := .venv
LOWEST := .venv-lowest
BIN := $(VENV)/bin

.PHONY: demo test test-lowest lint bench

demo: $(VENV)/ready
	$(BIN)/python train.py

test: $(VENV)/ready
	$(BIN)/pytest -q --numprocesses $(WORKERS)

# The pictures are drawn a second time with pygame, which overwrites pygame-ce wherever a user installs it.
test-lowest: $(LOWEST)/ready
	$(LOWEST)/bin/pytest -q --numprocesses $(WORKERS)
	PYTHONPATH="$(abspath $(LOWEST))/plain-pygame" $(LOWEST)/bin/pytest -q -k "picture or renders"

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/ready
	$(BIN)/pip install --quiet --constraint requirements.txt --editable ".[bench]"
	$(BIN)/pip install --quiet --no-deps qpth==0.0.18  # it declares numpy<2, but runs on 2
	for name in interfaces layer layer_memory layer_parts layer_study step training startup safety falsify swarm_speed swarm_safety \
		gcbf routes other_envs learned_models export; do $(BIN)/python benchmarks/$$name.py || exit 1; done

$(VENV)/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(LOWEST)/ready: pyproject.toml tests/lowest.py
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python tests/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --constraint $(LOWEST)/constraints.txt --editable ".[test]"
	$(LOWEST)/bin/pip install --quiet --upgrade --target $(LOWEST)/plain-pygame pygame
	touch $@
