# Each target sets up what it needs in .venv. It takes Python 3.11 or newer, and a C++ compiler.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

# The newest CUDA that the driver runs, such as 12.4. Empty where there is no driver.
DRIVER := $(shell $(PYTHON) -c 'import ctypes; version = ctypes.c_int(); \
	ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)); \
	version.value >= 12000 and print(f"{version.value // 1000}.{version.value % 1000 // 10}")' 2>/dev/null)

ifeq ($(DRIVER),)
  CUDA := nvrtc
else ifeq ($(basename $(DRIVER)),12)
  CUDA := cuda12
  NO_NEWER_THAN_DRIVER := 'cuda-toolkit<=$(DRIVER).999'
else
  CUDA := cuda13
endif

INSTALLED := $(VENV)/.installed-$(CUDA)$(DRIVER)
EXTRAS_report := $(CUDA),dask
EXTRAS_lab := $(EXTRAS_report),lab
EXTRAS_dev := $(EXTRAS_lab),dev

.PHONY: report test lab lint

report: $(INSTALLED)-report
	$(VENV)/bin/labkit run $(ARGS)

test: $(INSTALLED)-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lab: $(INSTALLED)-lab
	$(VENV)/bin/jupyter lab --ServerApp.root_dir=notebooks $(ARGS)

lint: $(INSTALLED)-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(INSTALLED)-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -e '.[$(EXTRAS_$*)]' $(NO_NEWER_THAN_DRIVER)
	@touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "labkit needs Python 3.11 or newer. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
