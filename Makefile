PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

INSTALLED := $(VENV)/.installed
OLDEST := $(VENV)-oldest
VIRTUAL := $(VENV)-gpu
COLAB := $(VENV)-colab
EXTENSION := python/leantrainer/_C.abi3.so
C_PATTERNS := -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.hpp'
C_SOURCES := $(shell find csrc $(C_PATTERNS))
C_TESTS := $(shell find tests $(C_PATTERNS))
C_FLAGS = -std=c11 -D_GNU_SOURCE -DPy_LIMITED_API=0x030A0000 -Icsrc \
	-isystem $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))') \
	-isystem $(shell $(BIN)/python -c 'import numpy; print(numpy.get_include())')

# One thread a worker: the tests are too small to gain from more.
WORKERS ?= 2
PYTEST_OPTIONS = -m pytest -q -n $(WORKERS) --dist worksteal
PYTEST = OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= $(1)/bin/python $(PYTEST_OPTIONS)
ON_VIRTUAL_GPUS = OMP_NUM_THREADS=1 $(1)/bin/python tests/cuda_sim/run.py --gpus $(2)
# Whatever an environment lacks comes from $(VENV).
BORROW = echo "import site; site.addsitedir('$$(echo $(abspath $(VENV))/lib/python*/site-packages)')" \
	> $$(echo $(1)/lib/python*/site-packages)/borrowed.pth

TRAINER_TESTS := $(addprefix tests/,trainer recovery schedule head models estimation \
	base compat evaluation streaming layers packing paging report safeguards sharded)
VIRTUAL_TESTS := $(TRAINER_TESTS) tests/cuda_sim/virtual_gpu \
	$(addprefix tests/examples/test_,colab_notebook.py docs.py five_runs.py)
COLAB_TESTS := $(addprefix tests/,compat trainer/test_on_a_gpu.py trainer/test_training.py \
	trainer/test_first_use.py recovery/test_gpu_caps.py evaluation/test_evaluation.py \
	paging/test_paged_training.py layers/test_attention.py safeguards/test_half_models.py \
	head/test_trl_losses.py estimation/test_full_size.py examples/test_colab_notebook.py)
QUICK_TESTS := tests/ops tests/head tests/recovery/test_splitting.py \
	tests/trainer/test_training.py tests/evaluation/test_evaluation.py \
	tests/safeguards/test_half_models.py tests/layout/test_imports.py

.PHONY: build newest virtual-gpu colab-gpu demo bench lint clean
.PHONY: test test-cpu test-quick test-virtual test-colab test-sim test-oldest
.PHONY: test-install test-pythons test-gpu
MAKEFLAGS += --no-print-directory
# The tests start many interpreters, which should not each compile the same modules.
unexport PYTHONDONTWRITEBYTECODE

build: $(EXTENSION)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	nvidia-smi -L >/dev/null 2>&1 || $(BIN)/python -m pip install -q torch==2.13.0
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

# An environment that exists already would otherwise hide a new release.
newest: $(INSTALLED)
	$(BIN)/python -m pip install -q --upgrade transformers accelerate peft trl
	@$(BIN)/python -m pip freeze | grep -E '^(torch|transformers|accelerate|peft|trl)=='

# It borrows torch, which is the slow part of an install.
$(OLDEST)/.installed: $(INSTALLED)
	$(BIN)/python -m venv --clear $(OLDEST)
	find $(abspath $(VENV))/lib/python*/site-packages -mindepth 1 -maxdepth 1 \
		-regextype egrep -regex '.*/(torch|functorch|triton|nvidia|cuda)[^/]*' \
		-exec ln -s -t $(OLDEST)/lib/python*/site-packages {} +
	$(OLDEST)/bin/python -m pip install -q --no-compile 'transformers==4.57.*' \
		accelerate 'peft<1' 'trl==0.24.*' pytest pytest-xdist
	touch $@

# The virtual GPU stands in for what these very builds of torch call.
$(VIRTUAL)/.installed: Makefile | $(INSTALLED)
	test -x $(VIRTUAL)/bin/python || $(BIN)/python -m venv $(VIRTUAL)
	$(VIRTUAL)/bin/python -m pip install -q --no-compile torch==2.14.1
	$(call BORROW,$(VIRTUAL))
	touch $@

# It borrows first, so that pip replaces only what does not suit these versions.
$(COLAB)/.installed: Makefile | $(INSTALLED)
	test -x $(COLAB)/bin/python || $(BIN)/python -m venv $(COLAB)
	$(call BORROW,$(COLAB))
	$(COLAB)/bin/python -m pip install -q --no-compile --no-warn-conflicts torch==2.11.0 \
		'transformers==5.15.*' accelerate peft trl
	touch $@

$(EXTENSION): $(C_SOURCES) setup.py | $(INSTALLED)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

virtual-gpu: build $(VIRTUAL)/.installed
	$(call ON_VIRTUAL_GPUS,$(VIRTUAL),1) -c pass

colab-gpu: build $(COLAB)/.installed
	$(call ON_VIRTUAL_GPUS,$(COLAB),1) -c pass

demo: build
	$(BIN)/python examples/demo.py

# On a GPU this is offline, in the environment of $(PYTHON). CASES holds names and options.
bench:
	@if $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then \
		export PYTHONPATH=$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH} HF_HUB_OFFLINE=1; \
		$(PYTHON) setup.py -q build_ext --inplace && $(PYTHON) -m benchmarks $(CASES); \
	else \
		$(MAKE) build && $(BIN)/python -m benchmarks $(CASES); \
	fi

test:
	$(MAKE) test-cpu
	$(MAKE) test-virtual
	$(MAKE) test-sim

test-cpu: build
	$(BIN)/python tests/toolkit/fetch.py
	$(call PYTEST,$(VENV))

test-quick: build
	$(call PYTEST,$(VENV)) -m 'not large' $(QUICK_TESTS)

# torch counts its GPUs once, so tests that need two have processes of their own.
test-virtual: virtual-gpu
	$(call ON_VIRTUAL_GPUS,$(VIRTUAL),1) $(PYTEST_OPTIONS) $(VIRTUAL_TESTS)
	$(call ON_VIRTUAL_GPUS,$(VIRTUAL),2) $(PYTEST_OPTIONS) -m two_gpus $(VIRTUAL_TESTS)

# pytest would also load the plugins of borrowed packages that this environment has replaced.
test-colab: colab-gpu
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(call ON_VIRTUAL_GPUS,$(COLAB),1) $(PYTEST_OPTIONS) -p xdist \
		-m 'not large' $(COLAB_TESTS)

test-oldest: build $(OLDEST)/.installed
	PYTHONPATH=python $(call PYTEST,$(OLDEST)) -m 'not large' $(TRAINER_TESTS)

# Each file builds its own copy, and none needs the torch that tests/conftest.py imports.
test-install: $(INSTALLED)
	$(call PYTEST,$(VENV)) --dist loadfile --confcutdir tests/install tests/install

# Downloads a torch for each interpreter. KEEP names a folder that saves them for the next run.
PYTHONS ?= python3.10 python3.11 python3.12 python3.13
test-pythons: $(INSTALLED)
	$(BIN)/python tests/install/pythons.py $(if $(KEEP),--keep $(KEEP)) $(PYTHONS)

test-sim: build
	$(BIN)/python tests/cuda_sim/run.py

# Offline, in the environment of $(PYTHON): nothing is installed. PARTS names some parts alone.
test-gpu: export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) tests/run_on_gpu.py $(if $(PROCESSES),--processes $(PROCESSES)) $(PARTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES) $(C_TESTS)
	$(BIN)/mypy
	@$(BIN)/clang-tidy --quiet $(filter %.c,$(C_SOURCES)) -- $(C_FLAGS)

clean:
	rm -rf build dist python/*.egg-info $(EXTENSION)
