PYTHON ?= python3
# On Linux, PyPI's torch brings several GB of CUDA libraries. With no GPU, set this to $(CPU_TORCH_INDEX_URL) instead.
TORCH_INDEX_URL ?=
CPU_TORCH_INDEX_URL ?= https://download.pytorch.org/whl/cpu
PORT ?= 8000
# Further arguments for the pytest of `make test-long`, `make test-agents`, `make test-voice` and `make test-triton`.
TESTS ?=
# The targets that `make fuzz` runs, which by default are all, and the time for each.
FUZZ ?=
FUZZ_SECONDS ?= 60

OPERATOR_IMAGE ?= quartet-operator:0.1.0
CPU_IMAGE ?= quartet-server:0.1.0-cpu
CUDA_IMAGE ?= quartet-server:0.1.0-cuda
# 1 puts piper-tts, which is under the GPL, in the server's images.
PIPER ?=
# 1 puts NIXL, which has proprietary modules, in them.
NIXL ?=
# The CUDA image's major version. 13 needs driver 580, and 12 driver 525.
CUDA ?= 13

# The GPU machine with no network that `make gpu-bundle` gathers wheels for. docs/gpu.md explains each parameter.
GPU_BUNDLE ?= build/gpu-bundle
GPU_PYTHON_VERSION ?= 3.12
GPU_LIMIT_MIB ?= 64
GPU_INSTALLED ?= scripts/gpu_installed.txt
GPU_GLIBC ?= 2.35
GPU_ARCHITECTURE ?= x86_64
# What `make test-gpu` runs, and where. DEVICE=cpu has the CPU stand in.
DEVICE ?= cuda
PARTS ?= tests benchmark
PART_SECONDS ?= 540
SHAPE ?=

BIN := .venv/bin
INSTALLED := .venv/installed
KIND_CLUSTER := quartet-tests
# The last release, from which the cluster tests upgrade.
RELEASE := fd18eaa
# The oldest that the chart's kubeVersion allows.
OLDEST_KUBERNETES := 1.30

.PHONY: demo test test-long test-clients test-agents test-voice test-api-server test-triton gpu-bundle test-gpu fuzz lint generate install images image-cuda test-kind

demo: $(INSTALLED) ## Serve examples/assistant.yaml on this machine and ask it a question
	@$(BIN)/python scripts/demo.py --port $(PORT)

test: $(INSTALLED) ## Unit, integration and release tests
	$(BIN)/pytest -m 'not long' -n 2 --dist loadgroup --durations=15

test-long: $(INSTALLED) ## The rest: real weights against transformers, fault runs, heavy requests, and more layouts of ranks
	$(BIN)/pytest -m long --durations=15 $(TESTS)

test-clients: $(INSTALLED) ## The page, other clients and the API's fuzzer. They need chromium and npm.
	$(BIN)/pytest tests/clients -m 'not long'

test-agents: $(INSTALLED) build/agents/installed ## Agent frameworks and Codex with default settings, and faults. They need npm.
	$(BIN)/pytest tests/clients --ignore tests/clients/voice -m long $(TESTS)

test-voice: $(INSTALLED) build/voice/installed ## Spoken conversations through the openai package, Pipecat and LiveKit
	$(BIN)/pytest tests/clients/voice $(TESTS)

# These clients are large and have their own needs, so they stay out of .venv.
build/agents/installed: tests/clients/agents/requirements.txt tests/clients/agents/package.json
	$(PYTHON) -m venv build/agents/venv
	build/agents/venv/bin/pip install --quiet -r tests/clients/agents/requirements.txt
	cp tests/clients/agents/package.json build/agents
	npm install --prefix build/agents --no-audit --no-fund --ignore-scripts
	touch $@

build/voice/installed: tests/clients/voice/requirements.txt
	$(PYTHON) -m venv build/voice/venv
	build/voice/venv/bin/pip install --quiet -r $<
	touch $@

test-api-server: $(INSTALLED) build/oldest-kubernetes/bin/kube-apiserver ## The chart and the CRD, on the oldest Kubernetes
	PATH="$(CURDIR)/build/oldest-kubernetes/bin:$$PATH" $(BIN)/pytest tests/api_server

build/oldest-kubernetes/bin/kube-apiserver:
	micromamba create -y -q -p '$(CURDIR)/build/oldest-kubernetes' -c conda-forge \
		kubernetes-server=$(OLDEST_KUBERNETES) kubernetes-client=$(OLDEST_KUBERNETES) etcd kubernetes-helm

# torch's CUDA builds bring Triton. For the others it stays out of .venv, where it would cost every rank 70 MB.
test-triton: $(INSTALLED) ## The CUDA kernels: compiled, and run on a GPU or else under Triton's interpreter
	test -d build/triton || $(BIN)/pip install --no-deps --target build/triton -c constraints.txt triton
	PYTHONPATH=build/triton $(BIN)/pytest tests/triton $(TESTS)

# Neither of these two installs the project: the first needs only pip, and the second runs where there is no network.
gpu-bundle: ## The wheels that a GPU machine with no network lacks
	test -d build/packaging || $(PYTHON) -m pip install --quiet --no-deps --target build/packaging -c constraints.txt packaging
	PYTHONPATH=build/packaging $(PYTHON) scripts/gpu_bundle.py --bundle '$(GPU_BUNDLE)' --limit-mib $(GPU_LIMIT_MIB) \
		--installed '$(GPU_INSTALLED)' --python-version $(GPU_PYTHON_VERSION) --glibc $(GPU_GLIBC) --architecture $(GPU_ARCHITECTURE)

test-gpu: ## The GPU tests and benchmark: from the bundle if there is one, and otherwise in .venv
	@$(PYTHON) scripts/gpu_check.py $(PARTS) --device $(DEVICE) --seconds $(PART_SECONDS) \
		$(if $(wildcard $(GPU_BUNDLE)),--bundle '$(GPU_BUNDLE)') $(if $(SHAPE),--shape $(SHAPE))

fuzz: $(INSTALLED) build/fuzz/sanitized ## Fuzz our parsers, and the native kernels under AddressSanitizer
	test -d build/atheris || $(BIN)/pip install --no-deps --target build/atheris -c constraints.txt atheris
	PYTHONPATH=build/atheris $(BIN)/python -m fuzz --seconds $(FUZZ_SECONDS) $(FUZZ)

build/fuzz/sanitized: CMakeLists.txt $(wildcard server/quartet_server/kernels/cpu/src/*) | $(INSTALLED)
	$(BIN)/pip install --no-deps --upgrade --target $@ -C install.strip=false \
		-C cmake.define.CMAKE_CXX_FLAGS='-fsanitize=address -fno-omit-frame-pointer -g1' .
	touch $@

lint: $(INSTALLED) ## Style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(INSTALLED) ## The CRD and docs/resource.md, from the spec
	$(BIN)/python -m quartet_operator.spec.generate

install: $(INSTALLED) ## Set up .venv

# The install compiles the native kernels, so it depends on their sources.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard server/quartet_server/kernels/cpu/src/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Quartet needs Python 3.11 or later. Set PYTHON.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX_URL),$(BIN)/pip install --no-deps --index-url $(TORCH_INDEX_URL) -c constraints.txt torch)
	$(BIN)/pip install -c constraints.txt -e '.[server,operator,piper,nixl,bench,dev]'
	touch $@

images: ## The operator's image and the server's CPU image
	docker build -f Dockerfile.operator -t $(OPERATOR_IMAGE) .
	docker build -f Dockerfile.server -t $(CPU_IMAGE) --build-arg TORCH_INDEX_URL=$(CPU_TORCH_INDEX_URL) --build-arg PIPER=$(PIPER) --build-arg NIXL=$(NIXL) .

image-cuda: ## The server's CUDA image
	docker build -f Dockerfile.server -t $(CUDA_IMAGE) --build-arg CUDA=$(CUDA) --build-arg PIPER=$(PIPER) --build-arg NIXL=$(NIXL) .

build/release-%: ## A release's source, from git's history
	mkdir -p build
	git archive --prefix=$(@F)/ --output=$@.tar $*
	tar -xf $@.tar -C build
	rm $@.tar

test-kind: PIPER := 1
test-kind: NIXL := 1
test-kind: export KUBECONFIG := $(CURDIR)/build/kubeconfig
test-kind: export QUARTET_OPERATOR_IMAGE := $(OPERATOR_IMAGE)
test-kind: export QUARTET_SERVER_IMAGE := $(CPU_IMAGE)
test-kind: export QUARTET_RELEASED_OPERATOR_IMAGE := quartet-operator:$(RELEASE)
test-kind: export QUARTET_RELEASED_SERVER_IMAGE := quartet-server:$(RELEASE)
test-kind: $(INSTALLED) images build/release-$(RELEASE) ## The cluster tests, on a kind cluster of their own
	$(MAKE) -C build/release-$(RELEASE) images OPERATOR_IMAGE=$$QUARTET_RELEASED_OPERATOR_IMAGE CPU_IMAGE=$$QUARTET_RELEASED_SERVER_IMAGE
	set -e; cache=$$($(BIN)/python scripts/download_test_models.py); \
	sed "s|HUB_CACHE|$$cache|" tests/cluster/kind.yaml | kind create cluster --name $(KIND_CLUSTER) --config - --wait 3m; \
	trap 'kind delete cluster --name $(KIND_CLUSTER)' EXIT; \
	kind load docker-image --name $(KIND_CLUSTER) $(OPERATOR_IMAGE) $(CPU_IMAGE) \
		$$QUARTET_RELEASED_OPERATOR_IMAGE $$QUARTET_RELEASED_SERVER_IMAGE; \
	$(BIN)/pytest tests/cluster
