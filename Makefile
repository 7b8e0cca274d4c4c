PYTHON ?= python3
CIFAR10_SUBSETS ?= ../shared/data
# An archive or a directory of CIFAR-10's class directories. Without it, the row `gaps` generates JPEG files.
CIFAR10_JPEG ?= $(wildcard $(CIFAR10_SUBSETS)/cifar10-jpeg.tar.xz)
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
PEERS := flow_matching==1.0.10 torchmetrics==1.9.0 lightning-utilities==0.15.3 prdc==0.2
BOTH_CORES := --numprocesses 2 --dist worksteal
QUICK := $(BOTH_CORES) -m "not slow and not inception and not large and not published"

.PHONY: sweep test test-slow test-cluster test-oldest test-oldest-ray test-inception test-large test-published test-gpu gpu-check lint docs reference bench bench-gpu constraints

sweep: .venv/.installed  ## The default study, or another: make sweep STUDY="fashion-small train.steps=3000"
	$(BIN)/python workflows/sweep.py $(STUDY)

test: .venv/.dev
	$(BIN)/pytest $(QUICK)

test-slow: .venv/.dev  ## Ray jobs, the wheel, faults, several nodes and scale
	$(BIN)/pytest $(BOTH_CORES) -m slow

test-cluster: .venv/.dev  ## Two nodes, S3 and an MLflow server, with one node killed
	$(BIN)/pytest -s -k test_study_on_s3_survives_node_loss tests/execution/backends/test_nodes.py

test-oldest: .venv-oldest/.installed  ## The quick tests, on the lower bounds in pyproject.toml
	.venv-oldest/bin/pytest $(QUICK)

test-oldest-ray: .venv-oldest/.installed  ## Every way of launching, and every fault, on the oldest Ray
	.venv-oldest/bin/pytest $(BOTH_CORES) tests/execution/backends

test-inception: .venv-inception/.installed
	.venv-inception/bin/pytest -m inception tests/evaluation

test-large: .venv/.dev
	$(BIN)/pytest -s -m large

test-published: .venv/.dev  ## CIFAR-10 in DINOv2-large against dgm-eval's figures; half an hour on one core
	CIFAR10_SUBSETS=$(abspath $(CIFAR10_SUBSETS)) $(BIN)/pytest -s -m published tests/evaluation

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu

gpu-check: .venv/.dev .venv/.peers  ## Tests, the benchmark and a study, within eight minutes
	$(BIN)/python -m benchmarks.gpu_check

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev  ## The manual, as a site in build/site
	$(BIN)/mkdocs build --strict

reference: .venv/.dev  ## Regenerate the reference pages for the config, the commands and the Python API
	$(BIN)/python -m tools.generate_reference

bench: .venv/.peers  ## Some rows only: make bench ROWS="sampling frechet"
	CIFAR10_JPEG="$(CIFAR10_JPEG)" $(BIN)/python -m benchmarks $(ROWS)

bench-gpu: .venv/.peers
	$(BIN)/python -m benchmarks --gpu $(ROWS)

constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python $(INSTALL) -e ".[dev]"
	(head -n 1 constraints.txt && $(BIN)/pip freeze --exclude-editable | sed 's/+.*//') > .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/python $(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@

# flow_matching has a non-commercial licence, so only the benchmark installs it.
.venv/.peers: .venv/.installed Makefile
	$(BIN)/python $(INSTALL) --no-deps $(PEERS)
	touch $@

# torch-fidelity needs torchvision, which needs the torch that it was built with. This also tests a second torch.
.venv-inception/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-inception
	grep -v -i -E '^(torch|triton|nvidia-.*|cuda-.*|setuptools)==' constraints.txt > .venv-inception/constraints.txt
	.venv-inception/bin/python $(INSTALL) --no-compile -c .venv-inception/constraints.txt -e ".[inception]" \
		torch==2.14.1 torchvision==0.29.1 torch-fidelity==0.4.0 pytest hypothesis
	touch $@

# Each "name>=1.2" becomes name==1.2, so a bound that cannot even be installed fails here.
.venv-oldest/.installed: pyproject.toml
	test -x .venv-oldest/bin/python || $(PYTHON) -m venv .venv-oldest
	grep -o -E '"[^"]+[>~]=[0-9.]+"' pyproject.toml | sed -E 's/"|\[.*\]//g; s/[>~]=/==/' > .venv-oldest/constraints.txt
	.venv-oldest/bin/python $(INSTALL) -c .venv-oldest/constraints.txt -e ".[dev]"
	touch $@
