PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest
PIP := $(BIN)/pip

# The tests start hundreds of Python processes, which would each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo console sandbox test thorough quick lowest lint bench stress generated release postgres

demo: .venv/.base postgres
	$(BIN)/pgweir demo

console: .venv/.console postgres
	$(BIN)/pgweir console --example --open $(ARGS)

sandbox: .venv/.base postgres
	$(BIN)/pgweir sandbox

test: .venv/.dev postgres
	$(BIN)/pytest -n auto -m "not thorough" $(ARGS)

thorough: .venv/.dev postgres
	$(BIN)/pytest -n auto $(ARGS)

quick: .venv/.dev postgres
	$(BIN)/pytest -n auto -m quick $(ARGS)

# An empty PYTHONTZPATH hides the system's time zones, which not every system has.
lowest: $(LOWEST)/.installed postgres
	PYTHONTZPATH= $(LOWEST)/bin/pytest -n auto -m quick $(ARGS)

lint: .venv/.dev postgres
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/sqlfluff lint sql pylib/pgweir/citus pylib/pgweir/demo pylib/pgweir/schema stress
	$(BIN)/python -m scripts.check_plpgsql

bench: .venv/.bench postgres
	$(BIN)/python -m bench $(ARGS)

stress: .venv/.console postgres
	@PATH="$$PATH:/usr/sbin" command -v pgbouncer >/dev/null || scripts/install-packages pgbouncer
	$(BIN)/python -m stress $(ARGS)

generated: .venv/.dev postgres
	$(BIN)/python -m scripts.build_migration
	$(BIN)/python -m scripts.build_reference
	$(BIN)/python -m scripts.build_catalog
	$(BIN)/python -m scripts.build_citus

release: thorough
	$(BIN)/python -m scripts.release $(VERSION)

postgres: .venv/.base
	@$(BIN)/python -c 'from pgweir.cluster import find_binaries; find_binaries()' 2>/dev/null \
		|| scripts/install-packages postgresql

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-packages python3-venv
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(PIP) install --quiet --editable .
	@touch $@

.venv/.%: pyproject.toml | $(BIN)/pip
	$(PIP) install --quiet --editable '.[$*]'
	@touch $@ .venv/.base

$(LOWEST)/.installed: pyproject.toml scripts/lowest_versions.py | .venv/.dev
	rm -rf $(LOWEST)
	$(BIN)/uv venv --quiet --python $(BIN)/python $(LOWEST)
	$(BIN)/python -m scripts.lowest_versions > $(LOWEST)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/constraints.txt \
		--editable '.[dev]'
	@touch $@
