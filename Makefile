# Needs only make and Python 3.11 or newer. Everything is installed into .venv.
# To choose the interpreter: make test PYTHON=/path/to/python3
# To pass arguments on:      make bench ARGS=--quick

BIN := .venv/bin
PARTS := client kg sandboxes service
DEMO_READY := .venv/.demo-ready
DEV_READY := .venv/.dev-ready
LIBRARIES_READY := .venv/libraries/.ready
FRAMEWORKS_READY := .venv/frameworks/.ready

NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name $(NEW_ENOUGH) 2>/dev/null && echo $$name && exit; done; echo python3)
# More than two cores would keep busy, since many tests wait for a limit or a timer.
WORKERS ?= 4
# Several libraries bring a plug-in that no test uses, and each worker would take seconds to load it.
PLUGINS := --disable-plugin-autoload -p xdist -p asyncio -p timeout -p anyio -p hypothesispytest
PYTEST := $(BIN)/pytest $(PLUGINS) --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# pip would compile on one core, and also the libraries' own tests, which are half of the work.
# A few files are meant for other versions of Python, so a failure is ignored, as pip does.
COMPILE_LIBRARIES := $(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib || true
# pip does not compile an editable package, and PYTHONDONTWRITEBYTECODE would leave it so.
COMPILE := $(BIN)/python -m compileall -q $(PARTS)

.PHONY: help demo test test-slow test-all lint bench soak dev libraries frameworks
.NOTPARALLEL:

help:
	@echo "make demo         run a pandas snippet cold and warm, and fan it out"
	@echo "make test         run the quick tests, which need nothing but Python"
	@echo "make test-slow    run the others: every jail mode, Docker, QEMU, wasm, Ray and a browser"
	@echo "make test-all     run both kinds"
	@echo "make lint         check style and types"
	@echo "make bench        compare latency and throughput with a bare fork and others"
	@echo "make bench-NAME   run another benchmark; make bench-list names them"
	@echo "make soak         send 10,000 runs and other work amid faults, then look for leaks"
	@echo "make dev          only install what test, lint, bench and soak need"

demo: $(DEMO_READY)
	@$(COMPILE)
	$(BIN)/python examples/demo.py $(ARGS)

test: dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: dev libraries frameworks
	$(PYTEST) -m slow $(ARGS)

test-all: dev libraries frameworks
	$(PYTEST) $(ARGS)

lint: $(DEV_READY) frameworks
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/basedpyright

bench: bench-compare

soak: bench-soak

bench-list: dev
	@$(BIN)/python -m benchmarks

bench-%: dev
	$(BIN)/python -m benchmarks $* $(ARGS)

dev: $(DEV_READY)
	@$(COMPILE)

libraries: $(LIBRARIES_READY)

frameworks: $(FRAMEWORKS_READY)

$(DEMO_READY): pyproject.toml | $(BIN)/pip
	@echo "Installing warmgraph, numpy and pandas into .venv (about a minute, once)."
	$(INSTALL) --editable '.[demo]'
	@$(COMPILE_LIBRARIES)
	@touch $@

$(DEV_READY): pyproject.toml requirements-dev.txt | $(BIN)/pip
	@echo "Installing warmgraph and the development tools into .venv (a few minutes, once)."
	$(INSTALL) --requirement requirements-dev.txt --editable '.[demo]'
	@$(COMPILE_LIBRARIES)
	@touch $@ $(DEMO_READY)

# Only the tests of forking need these, and are skipped on a Python that they have no wheels for.
$(LIBRARIES_READY): requirements-libraries.txt | $(BIN)/pip
	@echo "Installing pyarrow, polars, OpenCV and others into .venv/libraries (1 GB, once)."
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) install --quiet --disable-pip-version-check --no-compile \
		--only-binary :all: --no-deps --requirement requirements-libraries.txt && touch $@ || true
	@$(subst .venv/lib,$(@D)/lib,$(COMPILE_LIBRARIES))

# Only the type checker and the frameworks' tests need these. uv takes a fraction of pip's time.
$(FRAMEWORKS_READY): requirements-frameworks.txt | $(DEV_READY)
	@echo "Installing Inspect and deepagents into .venv/frameworks (200 MB, once)."
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps \
		--requirement requirements-frameworks.txt
	@touch $@

# pip is the last thing that `venv` writes, so an interrupted attempt is made again.
$(BIN)/pip:
	@$(PYTHON) $(NEW_ENOUGH) 2>/dev/null || { \
		echo "warmgraph needs Python 3.11 or newer, and $(PYTHON) is $$($(PYTHON) -V 2>/dev/null || echo 'missing or too old')."; \
		echo "Install one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python3"; \
		exit 1; } >&2
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || { \
		echo "$(PYTHON) cannot make a virtual environment: it lacks the venv or ensurepip module."; \
		echo "On Debian and Ubuntu: sudo apt install python3-venv"; \
		exit 1; } >&2
	$(PYTHON) -m venv .venv
