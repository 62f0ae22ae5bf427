# conda env create -f environment.yml && conda activate opstudy && jupyter lab notebooks
name: opstudy
channels: [conda-forge, nodefaults]
dependencies:
  - python>=3.11
  # This may resolve to the CPU build. Write pytorch=*=cuda* to insist on a GPU; that brings Triton too.
  - pytorch>=2.11
  - filelock
  - ipykernel
  - jinja2
  - jupyterlab
  - lazy-loader
  - matplotlib-base
  - nbconvert-core
  - numpy
  - nvidia-ml-py
  - pandas
  - papermill
  - psutil
  - pydantic
  - ruamel.yaml
  - seaborn-base
  - tqdm
  - typer
  - pip
  - pip: ["-e .[lab]"]
