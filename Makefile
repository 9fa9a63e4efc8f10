# Each target sets up what it needs in .venv. It takes Python 3.11 or newer, and a C++ compiler.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

# The CUDA release that suits the driver and the GPUs, such as 12.4. Empty where there is no driver.
RELEASE := $(shell $(PYTHON) labkit/backends/cuda/installation.py 2>/dev/null)

ifeq ($(RELEASE),)
  CUDA := nvrtc
else ifeq ($(basename $(RELEASE)),12)
  CUDA := cuda12
  NO_NEWER_THAN_DRIVER := 'cuda-toolkit<=$(RELEASE).999'
  OTHER_CUPY := cupy-cuda13x
else
  CUDA := cuda13
  OTHER_CUPY := cupy-cuda12x
endif

INSTALLED := $(VENV)/.installed-$(CUDA)$(RELEASE)
EXTRAS_report := $(CUDA),dask
EXTRAS_lab := $(EXTRAS_report),lab
EXTRAS_dev := $(EXTRAS_lab),dev

PYTEST := $(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: report test test-slow lab lint docs

report: $(INSTALLED)-report
	$(VENV)/bin/labkit run $(ARGS)

test: $(INSTALLED)-dev
	$(PYTEST) -m "gpu or not slow" $(ARGS)

test-slow: $(INSTALLED)-dev
	$(PYTEST) -m "slow and not gpu" $(ARGS)

# The settings save widgets with a notebook, so that the explorer still shows when it is reopened.
lab: $(INSTALLED)-lab
	$(VENV)/bin/jupyter lab --ServerApp.root_dir=notebooks --LabApp.app_settings_dir=.jupyter $(ARGS)

lint: $(INSTALLED)-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(INSTALLED)-dev
	$(VENV)/bin/python tools/reference.py

# Two CuPys overwrite each other's files, so what was installed for another machine goes first.
$(INSTALLED)-%: pyproject.toml | $(VENV)/bin/pip
	@rm -f $(filter-out $(INSTALLED)-%,$(wildcard $(VENV)/.installed-*))
	$(if $(OTHER_CUPY),$(VENV)/bin/python -m pip uninstall --quiet --quiet --yes $(OTHER_CUPY))
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -e '.[$(EXTRAS_$*)]' $(NO_NEWER_THAN_DRIVER)
	@touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "labkit needs Python 3.11 or newer. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
