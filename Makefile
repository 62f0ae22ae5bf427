PYTHON ?= python3
BIN := .venv/bin

.PHONY: reports test test-quick lab lint bench

reports: .venv/installed
	$(BIN)/opstudy run $(ARGS)

test: .venv/installed-test
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

test-quick: .venv/installed-test
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not slow' $(ARGS)

lab: .venv/installed-lab
	$(BIN)/python -m jupyterlab notebooks

bench: .venv/installed
	$(BIN)/python benchmarks/kernels.py $(FAMILY) $(ARGS)

lint: .venv/installed-lint
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m nbstripout --verify notebooks/*.ipynb

# A torch that PYTHON already has matches the driver, so the new environment sees it, behind its own packages.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(PYTHON) -c 'import importlib.util as u, pathlib as p; s = u.find_spec("torch"); print(p.Path(s.origin).parents[1] if s else "")' \
		> "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/your-torch.pth"

# These look for their templates and pages under the running environment, so it needs its own copies.
own_jupyter = $(BIN)/python -m pip install --quiet --ignore-installed --no-deps \
	$$($(BIN)/python -m pip list --format=freeze | grep -E '^(ipykernel|nbconvert|jupyterlab(.pygments)?)==')

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	$(own_jupyter)
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	$(own_jupyter)
	touch $@
