PYTHON ?= python3
BIN := .venv/bin

# Nothing is compiled at install, so each module must be kept once it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest

demo: .venv/.installed
	$(BIN)/refgraft demo

test: .venv/.installed-dev
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest:
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# torch goes in first and alone, so that nothing else chooses its build.
.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	touch $@

.venv/.installed: pyproject.toml .venv/.torch
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

# The extras bring some 200 packages, which uv installs minutes sooner than pip.
.venv/.installed-dev: pyproject.toml .venv/.torch
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@ .venv/.installed
