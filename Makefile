PYTHON ?= python3
PORT ?= 3000
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST_PARALLEL := $(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile
NATIVE := CMakeLists.txt $(wildcard kernels/csrc/*.* kernels/csrc/isa/*.*)

# The tests start hundreds of processes, and without bytecode each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration test-triton test-compile test-docs test-clients test-deploy test-quantized
.PHONY: test-browser soak simulate screenshot dev lint stubs bench gpu-dry-run gpu-check gpu-tune

demo: .venv/built
	@$(BIN)/python examples/demo.py --port $(PORT)

# The unit tests, and the demo's server on real weights. For example: make test PYTEST_FLAGS="tests/router -x"
test: dev
	$(PYTEST_PARALLEL) -m "not triton" $(PYTEST_FLAGS)

# Real servers, and the benchmarks at toy size. It downloads GPT-2 and Phi-1.5 (3.4 GB), and needs 8 GB of memory.
test-integration: dev
	$(PYTEST_PARALLEL) -m "not triton" --ignore=integration-tests/serving/test_examples.py \
		integration-tests/accuracy integration-tests/serving integration-tests/lifecycle benchmarks/tests $(PYTEST_FLAGS)

# The GPU's kernels, which run under Triton's interpreter if there is no GPU.
test-triton: dev
	@rm -rf build/launches
	$(PYTEST_PARALLEL) -m triton -p tests.gpu.compile_variants --record-launches=build/launches \
		--ignore=tests/gpu/test_compiles.py tests integration-tests/serving $(PYTEST_FLAGS)

# Compiles the variants of the kernels that those tests launch, with the pinned Triton and with torch 2.11's.
# It needs no GPU. 80 is Ampere, 89 Ada, 90 Hopper and 100 Blackwell. All variants take 4 minutes of CPU for one
# Triton and one target. So without ALL_PAIRS=1 only Ada gets them all, since it has the least shared memory.
COMPILE := $(BIN)/python -m tests.gpu.compile_variants build/launches $(if $(ALL_PAIRS),--all 80 89 90 100)
test-compile: test-triton build/triton-3.6
	$(BIN)/pytest tests/gpu/test_compiles.py -m ""
	$(COMPILE) $(if $(ALL_PAIRS),,--all 89 --some 100)
	PYTHONPATH=build/triton-3.6 $(COMPILE) --some 80 90

build/triton-3.6: | dev
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-compile --target $@ triton==3.6.0

# The manual's links, and its examples against real servers. It needs curl.
test-docs: dev .venv/docs
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/pytest tests/docs integration-tests/docs $(PYTEST_FLAGS)

# Other projects' clients and tools. It needs grpcurl on the PATH, or micromamba to fetch it with.
test-clients: dev build/clients/installed
	@command -v grpcurl >/dev/null || [ -d build/grpcurl ] || \
		micromamba create --yes --quiet --prefix "$(CURDIR)/build/grpcurl" --channel conda-forge grpcurl
	PATH="$$PATH:$(CURDIR)/build/grpcurl/bin" HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 \
		build/clients/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder \
		integration-tests/clients $(PYTEST_FLAGS)

# The chart and its pods. It needs haproxy and dnsmasq, and micromamba to fetch whichever of the others are missing.
test-deploy: export PATH := $(PATH):/usr/sbin:$(CURDIR)/build/kubernetes/bin
test-deploy: dev
	@for program in helm kubectl kube-apiserver etcd; do command -v $$program >/dev/null || \
		micromamba create --yes --quiet --prefix "$(CURDIR)/build/kubernetes" --channel conda-forge \
		kubernetes-helm kubernetes-client kubernetes-server etcd || exit; done
	$(BIN)/pytest --numprocesses=2 --dist=loadfile integration-tests/deploy $(PYTEST_FLAGS)

# Quantised checkpoints that their formats' own libraries write.
test-quantized: dev build/quantizers/installed
	PYTHONPATH="$(CURDIR)/build/quantizers" HF_HUB_OFFLINE=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile \
		integration-tests/quantized $(PYTEST_FLAGS)

# Without their dependencies, which want an older transformers. Only AutoGPTQ's Python is used, so any wheel will do.
build/quantizers/installed: | .venv/tools
	$(INSTALL) --no-deps --upgrade --target $(@D) autoawq==0.2.9 bitsandbytes==0.50.2 compressed-tensors==0.21.0 loguru==0.8.0
	$(INSTALL) --no-deps --upgrade --target $(@D) --python-version 3.11 --platform manylinux2014_x86_64 auto-gptq==0.7.1
	@rm -rf $(@D)/tests  # one of them ships its own, which would hide ours
	@touch $@

MINUTES ?= 20
# Base models to launch and terminate under traffic. `make test-integration` does 3.
LAUNCHES ?= 50
soak: dev
	SOAK_MINUTES=$(MINUTES) LAUNCH_CYCLES=$(LAUNCHES) $(BIN)/pytest integration-tests/soak \
		$(if $(filter-out 0,$(LAUNCHES)),integration-tests/lifecycle/test_several_models.py) $(PYTEST_FLAGS)

# The scheduler against a simulated shard and its faults. `make test` runs the first 50 seeds.
SEEDS ?= 10000
simulate: dev
	SEEDS=$(SEEDS) $(BIN)/pytest --numprocesses=logical tests/router/scheduling/test_simulated.py $(PYTEST_FLAGS)

# These two need Chromium or Chrome, on the PATH or named by CHROMIUM.
test-browser: dev .venv/browser
	$(BIN)/pytest integration-tests/browser $(PYTEST_FLAGS)

screenshot: dev .venv/browser
	$(BIN)/python -m integration-tests.browser.screenshot docs/images/playground.png

dev: .venv/built .venv/dev

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.h' '*.cpp')

# For example: make bench BENCH_FLAGS="--only lorikeet llama --points 0 32", or make bench SCENARIO=flood
SCENARIO ?= adapters
bench: dev
	@$(BIN)/python -m benchmarks $(SCENARIO) $(BENCH_FLAGS)

gpu-dry-run: dev
	@env -u TRITON_INTERPRET $(BIN)/python -m benchmarks.gpu.dry_run --out "$(or $(OUT),build/gpu-dry-run)"

# Installs and builds nothing, since a machine with a GPU may have no network. A PYTHON that is named wins.
CHECK_PYTHON := $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))
gpu-check gpu-tune:
	@$(CHECK_PYTHON) -m benchmarks.gpu $(if $(filter gpu-tune,$@),--tune) $(if $(OUT),--out "$(OUT)") $(if $(filter 1,$(TOY)),--toy)

# Stubs refuse a runtime older than their generator, so this one is the oldest that pyproject.toml allows.
# inference.proto lies where its package says, and its stubs beside the shard's.
stubs:
	$(PYTHON) -m venv build/stubs
	build/stubs/bin/pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	PATH="$(CURDIR)/build/stubs/bin:$$PATH" python -m grpc_tools.protoc \
		-I lorikeet_proto=proto/lorikeet_proto/lorikeet/v1 -I proto --python_out=proto --grpc_python_out=proto \
		--mypy_out=proto --mypy_grpc_out=proto lorikeet_proto/inference.proto lorikeet_proto/shard.proto

.venv/tools: constraints.txt
	@$${CXX:-c++} --version >/dev/null 2>&1 || { echo "Lorikeet needs a C++20 compiler. Install one with" \
		"'apt install g++', 'dnf install gcc-c++' or, on macOS, 'xcode-select --install'." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo "Lorikeet needs Python 3.11" \
		"or later. Install it, and name it as in 'make $(MAKECMDGOALS) PYTHON=python3.12'." >&2; exit 1; }
	@echo "Setting up .venv. Downloading torch can take a few minutes."
	@$(PYTHON) -m venv .venv
	@$(INSTALL) torch scikit-build-core nanobind cmake ninja
	@touch $@

# Without isolation the build folder stays valid, so a later build compiles only what has changed.
.venv/built: .venv/tools pyproject.toml $(NATIVE)
	@echo "Installing Lorikeet and compiling its kernels."
	@$(INSTALL) --no-build-isolation --editable .
	@touch $@

.venv/dev: .venv/tools pyproject.toml | .venv/built
	@echo "Installing the test and lint tools."
	@$(INSTALL) --no-build-isolation --editable '.[dev]'
	@$(INSTALL) --no-deps trl  # only its chat templates are read
	@touch $@

.venv/browser: .venv/tools
	@$(INSTALL) playwright
	@touch $@

# What the guides' examples import.
.venv/docs: .venv/dev
	@$(INSTALL) datasets openai trl
	@touch $@

# An environment that sees .venv's packages behind its own, so that their pins don't meet and torch is shared.
build/clients/installed: integration-tests/clients/requirements.txt .venv/tools
	@echo "Installing the clients."
	@$(BIN)/python -m venv --clear --without-pip build/clients
	@$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo build/clients/lib/python*/site-packages)/venv.pth"
	@build/clients/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile -r $<
	@touch $@
