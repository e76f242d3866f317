PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run test setup lint benchmark benchmark-gpu benchmark-data benchmark-trainers benchmark-inference benchmark-sweeps benchmark-clusters benchmark-every-way

run: $(VENV)/example.installed
	$(BIN)/python run.py $(ARGS)

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/benchmark.installed
	$(BIN)/python benchmarks/compare.py $(ARGS)

benchmark-gpu: $(VENV)/gpu-benchmark.installed
	$(BIN)/python benchmarks/compare.py --device cuda --models mlp resnet gpt2 $(ARGS)
	$(BIN)/python benchmarks/compare_sweeps.py --jobs card $(ARGS)

benchmark-data: $(VENV)/benchmark.installed
	$(BIN)/python benchmarks/compare_data.py $(ARGS)

benchmark-trainers: $(VENV)/benchmark.installed
	$(BIN)/python benchmarks/compare_trainers.py $(ARGS)

benchmark-inference: $(VENV)/benchmark.installed
	$(BIN)/python benchmarks/compare_inference.py $(ARGS)

benchmark-sweeps: $(VENV)/benchmark.installed
	$(BIN)/python benchmarks/compare_sweeps.py $(ARGS)
	$(BIN)/python benchmarks/sweep_overhead.py

benchmark-clusters: $(VENV)/benchmark.installed
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/on_hosts.py $(ARGS)

benchmark-every-way: $(VENV)/dev.installed
	$(BIN)/python benchmarks/every_way.py $(ARGS)

setup: $(VENV)/example.installed $(VENV)/dev.installed

$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
