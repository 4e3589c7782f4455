PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test man

demo: .venv/runtime
	$(BIN)/jz gen-image "a red apple" -o out.png

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

man: .venv/runtime
	$(BIN)/python -m jiuzhang_cli.cli.manual man

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/runtime
