DEVICE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin
TOOLS := .venv/tools
INSTALLED := .venv/installed-$(DEVICE)
PACKAGES := app actors connectors configs
LOCK := $(BIN)/uv pip compile pyproject.toml --quiet --generate-hashes --no-header --no-annotate \
	--python-version 3.11 --python-platform x86_64-manylinux_2_35 --extra dev
MOONCAKE_NEEDS := libibverbs1 ibverbs-providers libcurl4 libnuma1
AS_ROOT = $$(test $$(id -u) = 0 || echo sudo -n)
APT = $(AS_ROOT) sh -c 'apt-get update -qq; apt-get install -y -qq --no-install-recommends $(1)' >/dev/null 2>&1
# Makes the four folders importable as `ray_epd` from another folder.
LINK = mkdir -p $(1)/ray_epd && for p in $(PACKAGES); do ln -sfn $(CURDIR)/$$p $(1)/ray_epd/$$p; done
# HAProxy binds ports on all interfaces, so it is tested in a network namespace that has only loopback.
BEHIND_HAPROXY := RAY_SERVE_ENABLE_HA_PROXY=1 HF_HUB_OFFLINE=1 unshare -rn sh -c 'ip link set lo up && exec "$$@"' -

.PHONY: install serve demo test test-unit test-ci test-full test-haproxy test-vllm test-device bench lint docs lock libibverbs chromium models helm prometheus

install: $(INSTALLED) libibverbs

.venv/requirements-$(DEVICE): requirements/$(DEVICE).txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --no-deps --require-hashes -r $<
	touch $@

$(INSTALLED): .venv/requirements-$(DEVICE) pyproject.toml
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --editable .
	touch $@

# Mooncake links against these even when it only uses TCP.
libibverbs: $(INSTALLED)
	@$(BIN)/python -c 'import ctypes, sys; list(map(ctypes.CDLL, sys.argv[1:]))' \
	libibverbs.so.1 libmlx5.so.1 libcurl.so.4 libnuma.so.1 2>/dev/null || \
	$(call APT,$(MOONCAKE_NEEDS)) || \
	echo "Mooncake needs: sudo apt-get install $(MOONCAKE_NEEDS), or sudo dnf install libibverbs libcurl numactl-libs"

chromium:
	@command -v chromium >/dev/null || $(call APT,chromium fonts-dejavu-core) || echo "The test of the status page needs Chromium"

# The tests of the Helm chart and its alerts find these programs on PATH, or else under .venv/tools.
helm: $(INSTALLED)
	@command -v helm >/dev/null || test -x $(TOOLS)/helm/bin/helm || { \
	command -v micromamba >/dev/null || { echo "The tests need Helm: put helm or micromamba on PATH"; exit 1; }; \
	micromamba create --quiet --yes --prefix $(CURDIR)/$(TOOLS)/helm --channel conda-forge kubernetes-helm=4.2.0; }

# conda-forge's build lacks promtool. Debian's is only unpacked, since installing it would start a server.
prometheus: $(INSTALLED)
	@{ command -v prometheus && command -v promtool; } >/dev/null || test -x $(TOOLS)/prometheus/bin/promtool || ( \
	mkdir -p $(TOOLS)/debs && cd $(TOOLS)/debs && \
	{ apt-get download -qq prometheus || { $(AS_ROOT) apt-get update -qq; apt-get download -qq prometheus; }; } && \
	{ apt-get download -qq promtool || true; } && for deb in *.deb; do dpkg-deb --extract $$deb .; done && \
	test -x usr/bin/promtool && rm -rf ../prometheus && mv usr ../prometheus && cd .. && rm -r debs ) || \
	{ echo "The tests need Prometheus: put prometheus and promtool on PATH"; exit 1; }

# For runs that have no network. Of SmolLM2, the tests use only the tokenizer.
models: install
	@$(BIN)/hf download --quiet HuggingFaceTB/SmolVLM-256M-Instruct --exclude 'onnx/*' >/dev/null
	@$(BIN)/python -c 'from transformers import AutoTokenizer as T; T.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")'

serve: install
	@$(BIN)/epd serve $(CONFIG)

demo: install
	@$(BIN)/epd demo $(if $(IMAGE),--image "$(IMAGE)")

test: install
	$(BIN)/pytest -m "not ci and not full"

test-ci: install chromium helm prometheus
	$(BIN)/pytest -m "ci and not full"

test-unit: install
	$(BIN)/pytest tests/unit -m "not ci and not full"

test-full: install chromium helm prometheus test-haproxy
	$(BIN)/pytest

test-haproxy: models
	$(BEHIND_HAPROXY) $(BIN)/pytest tests/engines/test_clients.py tests/engines/test_ingress.py

# VERSION is a version of vLLM such as 0.37.0, or the path of a wheel or of a checkout.
test-vllm: install
	$(if $(VERSION),,$(error Say which vLLM, as in `make test-vllm VERSION=0.37.0`))
	$(BIN)/python -m tests.upgrade "$(VERSION)"

# Needs no install: any Python with torch, NumPy and pytest will do.
test-device: DEVICE_PYTHON = PYTHONPATH=.venv-links:$$PYTHONPATH $(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON))
test-device:
	@$(call LINK,.venv-links)
	$(DEVICE_PYTHON) -m pytest tests/device
	$(DEVICE_PYTHON) -m benchmarks.device

bench: install $(if $(HAPROXY),models)
	$(if $(HAPROXY),$(BEHIND_HAPROXY)) $(BIN)/python -m benchmarks $(BENCH) $(if $(TRACE),--trace "$(TRACE)")

# mypy cannot follow the package-dir mapping, so it reads the folders through links.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(call LINK,.venv/typed)
	MYPYPATH=.venv/typed $(BIN)/mypy -p ray_epd

# Builds the manual into site/. A broken link or anchor, or a page that mkdocs.yml does not list, fails the build.
docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lock:
	$(LOCK) --extra cpu --extra data --override requirements/cpu-override.txt -o requirements/cpu.txt
	$(LOCK) --extra cuda -o requirements/cuda.txt
