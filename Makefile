PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
EXPERIMENTS := $(basename $(notdir $(wildcard conf/experiment/*.yaml)))

.PHONY: install demo test lint bench results rivals $(EXPERIMENTS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/bsbench compare optimizer=examples.signum.Signum output_dir=results/runs/demo

test: install
	$(BIN)/python -m compileall -q bsbench
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Some suites only: make bench ARGS="step study"
bench: install
	$(BIN)/python -m scripts.bench $(ARGS)

# Rebuilds the published tables and figures from results/logs.
results: install
	$(BIN)/python -m scripts.results

# Makes the stored rivals anew, in many hours. If it is stopped, the same command resumes.
rivals: install
	rm -rf bsbench/reference
	$(BIN)/python -m scripts.rivals make offline
	$(BIN)/python -m scripts.rivals make small

# Scaled down: make bsadam-mnist ARGS="trainer.epochs=10 seed=0"
$(EXPERIMENTS): install
	$(BIN)/bsbench train -m experiment=$@ output_dir=results/runs/$@ $(ARGS)
	$(BIN)/bsbench report results/runs/$@
