# make train [ARGS="steps=800"]   train a tiny model; run it again and it resumes
# make test-quick                 lint, and run the tests that start no job or server
# make test                       lint, and run all the tests
# make soak [ARGS=...]            kill and resume a job over and over
# make lock                       move requirements.lock to the newest releases; then run make test
#
# Each target first installs what it needs into .venv, in the versions of requirements.lock. PYTHON chooses the
# interpreter for a new .venv: 3.11, 3.12 or 3.13.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Where Python may not write bytecode itself, every process of a job would compile all source anew.
# compileall writes it on all cores, pip on one. A package's file that does not compile is no reason to stop.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
# The lock holds setuptools too, and a separate build environment would take the newest.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --no-build-isolation --constraint requirements.lock
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --durations 10

.PHONY: train test-quick test bytecode lint soak lock setup

# $(value) hands ARGS to the shell as it was typed, without make's own expansion.
# After Ctrl-C the trainer saves and leaves with status 75, which is no error.
unexport ARGS
train: $(VENV)/.core
	@stopped() { [ $$? != 75 ] || exit 0; }; trap : INT; trap stopped EXIT; \
	  $(BIN)/python -m MaxText.train configs/quickstart.yml $(value ARGS)

test-quick: lint bytecode
	$(PYTEST) -m 'not slow and not optional'

test: lint bytecode
	$(PYTEST)

bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q MaxText tests

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck --external-sources --source-path=SCRIPTDIR .ci/run $$(find end_to_end -name '*.sh')

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak $(value ARGS)

lock: $(BIN)/pip
	$(INSTALL) uv
	$(BIN)/uv pip compile setup.py --extra dev --universal --python-version 3.11 --upgrade --quiet \
	  --no-annotate --custom-compile-command 'make lock' --output-file requirements.lock

setup: $(VENV)/.core

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: requirements.txt requirements.lock setup.py | $(BIN)/pip
	$(INSTALL) setuptools
	$(INSTALL) --editable .
	$(COMPILE)
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) --editable '.[dev]'
	$(COMPILE)
	@touch $@
