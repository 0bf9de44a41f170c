PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo sandbox test lint bench stress generated postgres

demo: .venv/.base postgres
	$(BIN)/pgweir demo

sandbox: .venv/.base postgres
	$(BIN)/pgweir sandbox

test: .venv/.dev postgres
	$(BIN)/pytest -n auto $(ARGS)

lint: .venv/.dev postgres
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/sqlfluff lint sql pylib/pgweir/citus pylib/pgweir/demo stress
	$(BIN)/python -m scripts.check_plpgsql

bench: .venv/.bench postgres
	$(BIN)/python -m bench $(ARGS)

stress: .venv/.base postgres
	@PATH="$$PATH:/usr/sbin" command -v pgbouncer >/dev/null || scripts/install-packages pgbouncer
	$(BIN)/python -m stress $(ARGS)

generated: .venv/.base postgres
	$(BIN)/python -m scripts.build_migration
	$(BIN)/python -m scripts.build_reference

postgres: .venv/.base
	@$(BIN)/python -c 'from pgweir.cluster import find_binaries; find_binaries()' 2>/dev/null \
		|| scripts/install-packages postgresql

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-packages python3-venv
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@ .venv/.base
