PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
VENV_STAMP := .venv/python-$(PYTHON_VERSION)
# uv finds or downloads the interpreter. If it is not on PATH, it is installed into .cache/uv.
PRIVATE_UV := .cache/uv/bin/uv
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo $(PRIVATE_UV))
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python
# A directory of conversations with labelled evidence: see docs/benchmarks.md.
DATA ?= data/recall

.PHONY: run demo test docs lint browser e2e soak bench

run: .venv/installed
	$(BIN)/memoryd run

demo: .venv/installed
	$(BIN)/memoryd demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto --dist worksteal --durations 10

docs: .venv/installed
	$(BIN)/python -m scripts.generate_reference

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

browser: .venv/installed-dev
	$(BIN)/pytest -q -m browser

e2e: .venv/installed-dev
	$(BIN)/pytest -q -m e2e tests/e2e

soak: .venv/installed-dev
	SOAK=1 $(BIN)/pytest -q -s tests/daemon/test_crash_recovery.py tests/daemon/test_load.py tests/server/test_every_route.py

bench: .venv/installed-dev .venv/installed-peers
	$(BIN)/python -m bench --data $(DATA)

# python3 runs in /, because a pyenv shim fails here if pyenv lacks the version in .python-version.
$(PRIVATE_UV):
	@(cd / && python3 -m venv "$(CURDIR)/.cache/uv" && "$(CURDIR)/.cache/uv/bin/pip" install uv) >/dev/null 2>&1 || \
		{ echo "Install uv (https://docs.astral.sh/uv/), then run make again." >&2; exit 1; }

$(VENV_STAMP): | $(filter $(PRIVATE_UV),$(UV))
	@$(UV) python find --system $(PYTHON_VERSION) >/dev/null 2>&1 || \
		$(UV) python install --no-bin $(PYTHON_VERSION) >/dev/null 2>&1 || \
		{ echo "Install Python $(PYTHON_VERSION), which uv could not download, then run make again." >&2; exit 1; }
	rm -rf .venv
	$(UV) venv --quiet --seed --python $(PYTHON_VERSION) .venv
	touch $@

.venv/installed: pyproject.toml $(VENV_STAMP) | $(filter $(PRIVATE_UV),$(UV))
	$(INSTALL) -e .
	$(BIN)/python -m compileall -q memoryd
	touch $@

.venv/installed-%: pyproject.toml $(VENV_STAMP) | $(filter $(PRIVATE_UV),$(UV))
	$(INSTALL) -e '.[$*]'
	touch $@
