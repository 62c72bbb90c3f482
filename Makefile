PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --only-binary=:all: -c ci/constraints.txt

.PHONY: ops test lint

ops: .venv/package
	$(BIN)/opharness run --op-level quick
	@echo "For every case: $(BIN)/opharness run [--place P] [--op-type OP] [--op-report DIR]"

test: .venv/tools ops lint
	$(BIN)/pytest tests -q -rfEs --no-fold-skipped -n auto --dist worksteal

# mypy and import-linter cannot follow the renamed packages, so they read a tree of links.
lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	rm -rf build/links && mkdir -p build/links/opharness
	ln -s $(CURDIR)/harness/* $(CURDIR)/devices $(CURDIR)/op_tests build/links/opharness
	cd build/links && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir /dev/null -p opharness
	cd build/links && PYTHONPATH=. ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo

.venv/package: pyproject.toml ci/constraints.txt $(wildcard setup.py devices/onednn/*.cpp)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/tools: .venv/package ci/tools.txt
	$(INSTALL) -r ci/tools.txt
	touch $@
