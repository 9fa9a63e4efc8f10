# The same lab from conda-forge: conda env create -f environment.yml (docs/install.md has the rest).
name: labkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.11,<3.14
  - pip
  - hatchling
  - editables
  - make
  - cxx-compiler
  - beautifulsoup4 >=4.12
  - cloudpickle >=3.0
  - ipykernel >=6.17.1
  - ipython >=7.34
  - ipywidgets >=7.7.1
  - jinja2 >=3.1
  - jupyter_client >=7.4.9,!=8.0.*
  - lazy_loader >=0.4
  - markupsafe >=2.1
  - matplotlib-base >=3.8.4
  - mistune >=3.0
  - ml_dtypes >=0.5,<0.7
  - nbclient >=0.10
  - nbformat >=5.9
  - numpy >=2.2.5
  - pandas >=2.2.2
  - papermill >=2.6
  - pillow >=9.2
  - pyyaml >=6.0
  - tqdm >=4.66
  # CUDA. NVRTC must be no newer than the driver: for a CUDA 12 driver, change this line to its version.
  # A GPU before sm_75 needs 12.9 at most.
  - cuda-version =13.0
  - cuda-bindings
  - cuda-crt-dev_linux-64  # for mma.h. On ARM: cuda-crt-dev_linux-aarch64
  - cuda-cudart-dev
  - cuda-nvdisasm
  - cuda-nvrtc
  - cuda-pathfinder >=1.3
  - cupy-core >=14.0.1
  - nvidia-ml-py
  # Many GPUs, JupyterLab, and the tests.
  - distributed >=2024.8
  - jupyterlab >=4.2
  - griffe >=2.0,<3
  - hypothesis
  - psutil
  - pytest >=8
  - pytest-xdist
