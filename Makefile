# make train [ARGS="steps=800"]   train a tiny model; run it again and it resumes
# make test-quick                 lint, and run the tests that start no job or server
# make test                       lint, and run all the tests
# make test-maxtext               run Google's MaxText on our checkpoints; needs Linux and Python 3.12
# make test-programs              kill and damage Tunix, Keras, Kauldron, Brax, Flax and MaxText; needs the same
# make test-ray                   lose and regain hosts of a Ray cluster on loopback; needs Linux
# make test-oldest                the quick tests, on the oldest releases that setup.py allows
# make compile-check [ARGS=...]   compile for TPUs and H100s that are not here, and check that the programs fit
# make soak [ARGS=...]            kill and resume a job over and over
# make lock                       move the locks to the newest releases; then run make test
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
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --durations 10 -rfEs
# Other people's programs, Ray, the oldest releases and the accelerators' compilers get environments of their own.
MAXTEXT := $(VENV)-maxtext
PROGRAMS := $(VENV)-programs
# Little of these two is ever imported, so Python compiles it on first use.
ISOLATED := env -u PYTHONDONTWRITEBYTECODE tests/upstream/isolated.sh
# The variable lets pyenv find an interpreter that is installed but not selected.
MAXTEXT_PYTHON ?= PYENV_VERSION=3.12 python3.12
RAY := $(VENV)-ray
OLDEST := $(VENV)-oldest
COMPILERS := $(VENV)-compilers
LOCK := $(BIN)/uv pip compile --universal --upgrade --quiet --no-annotate --custom-compile-command 'make lock'

.PHONY: train test-quick test test-maxtext test-programs test-ray test-oldest compile-check bytecode seaweedfs lint soak lock setup

# $(value) hands ARGS to the shell as it was typed, without make's own expansion.
# After Ctrl-C the trainer saves and leaves with status 75, which is no error.
unexport ARGS
train: $(VENV)/.core
	@stopped() { [ $$? != 75 ] || exit 0; }; trap : INT; trap stopped EXIT; \
	  $(BIN)/python -m MaxText.train configs/quickstart.yml $(value ARGS)

test-quick: lint bytecode
	$(PYTEST) -m 'not slow and not optional'

test: lint bytecode seaweedfs
	$(PYTEST)

test-maxtext: $(MAXTEXT)/.installed
	$(ISOLATED) $(MAXTEXT)/bin/python -m pytest -m '' --durations 5 tests/upstream $(value ARGS)

test-programs: $(PROGRAMS)/.installed
	$(ISOLATED) $(PROGRAMS)/bin/python -m pytest -m '' --durations 5 tests/programs $(value ARGS)

test-ray:
	$(MAKE) $(RAY)/.dev VENV=$(RAY)
	$(RAY)/bin/python -m pip install --quiet --constraint requirements.lock 'ray[train]==2.61.0'
	tests/upstream/isolated.sh $(RAY)/bin/python -m pytest -m '' -s tests/elastic $(value ARGS)

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest -n 2 -m 'not slow and not optional' $(value ARGS)

compile-check:
	$(MAKE) setup VENV=$(COMPILERS)
	$(COMPILERS)/bin/python -m MaxText.compiling.plugins
	$(COMPILERS)/bin/python -m MaxText.compiling $(value ARGS)

bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q MaxText tests

# A real S3 server for the tests.
seaweedfs: | $(BIN)/pip
	@[ -x $(VENV)/seaweedfs/bin/weed ] \
	  || micromamba create -q -y -p $(abspath $(VENV))/seaweedfs -c conda-forge seaweedfs=4.18 \
	  || echo "SeaweedFS could not be installed with micromamba, so the s3:// tests will be skipped."

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck --external-sources --source-path=SCRIPTDIR .ci/run $$(find end_to_end tests -name '*.sh')

soak: $(VENV)/.dev seaweedfs
	$(BIN)/python -m tests.soak $(value ARGS)

lock: $(BIN)/pip
	$(INSTALL) uv
	$(LOCK) --python-version 3.11 setup.py --extra dev --output-file requirements.lock
	$(LOCK) --python-version 3.12 setup.py tests/upstream/requirements.in --output-file tests/upstream/requirements.lock
	$(subst --universal,--python-platform linux,$(LOCK)) --python-version 3.12 setup.py tests/programs/requirements.in \
	  --output-file tests/programs/requirements.lock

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

$(MAXTEXT)/.installed: tests/upstream/requirements.lock
$(PROGRAMS)/.installed: tests/programs/requirements.lock
$(MAXTEXT)/.installed $(PROGRAMS)/.installed: setup.py | $(BIN)/pip
	@$(MAXTEXT_PYTHON) -c '' || { echo "MaxText needs Python 3.12, as in: make test-maxtext MAXTEXT_PYTHON=/path/to/python"; exit 1; }
	$(INSTALL) uv
	$(MAXTEXT_PYTHON) -m venv --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps --requirement $(filter %.lock,$^)
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps --no-build-isolation --editable .
	@touch $@

# The tests' own packages come second, in the newest releases that leave the others as they are.
$(OLDEST)/.installed: requirements.txt setup.py | $(BIN)/pip
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip compile --quiet --python $(OLDEST) --resolution lowest-direct --upgrade setup.py \
	  $(addprefix --extra ,gcs s3 parquet hf sentencepiece bench) --output-file $(OLDEST)/oldest.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --compile-bytecode --constraint $(OLDEST)/oldest.txt --editable '.[dev]'
	@touch $@
