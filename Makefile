PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/ready
	$(BIN)/python train.py

test: .venv/ready
	$(BIN)/pytest -q --numprocesses 2

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/pip install --quiet --constraint requirements.txt --editable ".[bench]"
	$(BIN)/pip install --quiet --no-deps qpth==0.0.18  # it declares numpy<2, but runs on 2
	for name in interfaces layer layer_memory layer_study step training startup safety falsify swarm_speed swarm_safety \
		gcbf routes other_envs learned_models export; do $(BIN)/python benchmarks/$$name.py || exit 1; done

.venv/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
