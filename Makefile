PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
RESULTS ?= .bench/results.json
CHART ?= .bench/chart.svg
MAKEFLAGS += --no-print-directory

.PHONY: test demo talk bench bench-install bench-report bench-real

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not alone"
	$(BIN)/pytest -m alone

demo: .venv/installed
	$(BIN)/python -m cueline.examples.demo

talk: .venv/installed
	$(BIN)/cueline serve

# Its standard output is the JSON alone, so nothing on the way to it may echo.
bench: bench-install
	@.bench/cueline/bin/python -m bench peers --phrases all --save $(RESULTS) $(ARGS)

bench-install:
	@$(MAKE) --silent --jobs 2 .bench/cueline/installed .bench/livekit/installed .bench/pipecat/installed >&2

bench-report: .bench/report/installed
	@.bench/report/bin/python -m bench report $(RESULTS) --chart $(CHART)

bench-real: .venv/installed
	@$(BIN)/python -m bench real $(ARGS)

# The peers are not pinned, so that pip takes the newest release that installs.
.bench/livekit/installed: PACKAGES := livekit-agents
.bench/pipecat/installed: PACKAGES := pipecat-ai
.bench/report/installed: PACKAGES := matplotlib msgspec
.bench/cueline/installed: PACKAGES := --editable .
.bench/cueline/installed: pyproject.toml

.bench/%/installed:
	@echo "Installing $(@D)" >&2
	@$(PYTHON) -m venv $(@D) >&2
	@$(@D)/bin/pip install --quiet $(PACKAGES) >&2
	@touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
