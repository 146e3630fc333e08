# Every target builds its own environment in .venv first. To choose the Python:
#   make demo PYTHON=/path/to/python
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q --numprocesses 2 --dist worksteal

# pip compiles no bytecode, so each module is compiled, and must be cached, on its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long check docs bench clean

demo: $(VENV)/with-core
	$(BIN)/dimred example counts -o demo/counts.zarr --overwrite
	$(BIN)/dimred run configs/quickstart.yaml --overwrite

# The test processes occupy the cores, so BLAS threads would only compete with them.
test: MARKERS = not long
test: $(VENV)/with-test
	OPENBLAS_NUM_THREADS=1 $(PYTEST) -m "$(MARKERS)"

test-long: MARKERS = long
test-long: $(VENV)/with-test
	$(PYTEST) -m "$(MARKERS)"

check: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/with-docs
	$(BIN)/python -m sphinx --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/html

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) demo build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each of these is the install with one extra.
$(addprefix $(VENV)/with-,core test dev docs bench): $(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".$(if $(filter core,$*),,[$*])"
	@touch $@
