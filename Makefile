PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test long lint format bench kills layouts gpu-check floors

demo: .venv/.examples  ## Train a small net on the digits
	$(BIN)/python examples/digits.py

test: lint  ## Everything that CI runs
	$(BIN)/pytest --numprocesses 2 --quiet -m "not long"

long: .venv/.dev .venv/.recipes  ## The tests that take too long for CI. It downloads distilgpt2
	$(BIN)/pytest --numprocesses 2 --quiet -m long

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: .venv/.dev .venv/.bench  ## The figures in docs/performance.md. Run it on an idle machine
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/python -m benchmarks.collectives
	$(BIN)/python benchmarks/functional.py
	$(BIN)/python -m benchmarks.gpt
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.lora
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/compare.py

kills: .venv/.dev  ## 230 random SIGKILLs of a run that saves every step, and 1,000 runs with mishaps
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.kills
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.mishaps

layouts: .venv/.dev  ## Every mesh in docs/distributed.md, on 4 and 8 ranks
	FUNCTRAIN_TEST_ALL_LAYOUTS=1 $(BIN)/pytest --quiet tests/layouts

# As in: make floors EXCEPT=torch TESTS=tests/integrations
floors:  ## The tests on the oldest versions that pyproject.toml allows, in .venv/floors
	$(PYTHON) -m venv .venv/floors
	$(PYTHON) -m tests.floors $(EXCEPT) > .venv/floors/constraints.txt
	.venv/floors/bin/pip install --quiet --constraint .venv/floors/constraints.txt --editable ".[dev]"
	.venv/floors/bin/pytest --quiet $(TESTS)

# It installs nothing and leaves .venv out, so that the torch under test is the user's own.
gpu-check:  ## Try functrain on a GPU, with the torch and the packages that PYTHON has
	$(PYTHON) -m functrain.gpu_check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp per extra, so that the demo does not wait for the host frameworks to install.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$*]"
	touch $@
