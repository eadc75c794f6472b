# `make run` and `make test` need only Python 3.11 or newer: each makes its environment in .venv.

PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PORT ?= 8080
# More than there are cores, since a test that has a server spends a third of its time waiting for it.
TEST_WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() * 3 // 2, 12))')

.PHONY: run test drills soak bench screenshots lint format constraints clean

run: .venv/runs  ## Run the examples, with their home in .windward
	@WINDWARD_HOME=$${WINDWARD_HOME:-.windward} WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION=False \
		$(BIN)/windward standalone examples --port $(PORT)

# The tests of one file share a server, so each file goes to one worker.
test: .venv/tests  ## Unit and integration tests, and the conformance cases on SQLite
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n $(TEST_WORKERS) --dist loadfile -m "not drill and not soak"

drills: .venv/tests .venv/axe.min.js  ## The slow checks: other databases, the browser, packaging, crashes
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto --dist loadgroup -m "drill and not soak"

soak: .venv/tests  ## The long checks, for an hour or two: seeds, kills, the heavy limits, 100,000 tasks
	@$(BIN)/python -m compileall -q src
	cd tests && ../$(BIN)/python -m system.chaos 0 10000
	cd tests && ../$(BIN)/python -m conformance.differential 2 && ../$(BIN)/python -m conformance.differential 3
	KILLS=50 $(BIN)/pytest -s tests/system/faults/test_kills.py
	$(BIN)/pytest -m soak
	$(BIN)/python benchmarks/soak

bench: .venv/tests .venv/airflow  ## Windward beside Airflow, for a quarter of an hour. Linux only
	@$(BIN)/python -m compileall -q src
	$(BIN)/python benchmarks/compare $(BIN)/windward .venv/airflow/bin/airflow

screenshots: .venv/tests  ## Remake the README's pictures
	$(BIN)/python docs/screenshots/make

lint: .venv/tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/tests
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

constraints: .venv/tests  ## Pin the newest versions
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --upgrade \
		--no-header --no-annotate --quiet --output-file constraints.txt

clean:
	rm -rf .venv .windward

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Windward needs Python 3.11 or newer. Install it, or set PYTHON=."; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/runs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/tests: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/runs

# In an environment of its own. Only the benchmark runs it.
.venv/airflow: | .venv/tests
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --compile-bytecode --python $@ apache-airflow==3.4.1 psycopg2-binary asyncpg \
		|| { rm -rf $@; exit 1; }

# The accessibility checker of the browser tests. Without npm they skip that check.
.venv/axe.min.js: | $(BIN)/python
	-cd .venv && npm pack --silent axe-core@4.14.1 && tar -xzf axe-core-*.tgz --strip-components=1 package/axe.min.js
