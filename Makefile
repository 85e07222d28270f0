# Each target does all of its own set-up, once. See docs/building.md.
PYTHON ?= python3
CAFFE_GPU ?= AUTO
# The exact version of every Python package. Empty takes the newest.
LOCK ?= packages/lock.txt
PIP_INSTALL := .venv/bin/pip install --quiet $(LOCK:%=--constraint %)

VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH):/usr/local/cuda/bin
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
ifeq ($(filter ON OFF AUTO,$(CAFFE_GPU)),)
  $(error CAFFE_GPU is "$(CAFFE_GPU)". Give ON, OFF or AUTO)
else ifneq ($(CAFFE_GPU),OFF)
  # CUDA's major version, or nothing for the CPU build.
  CUDA := $(firstword $(shell CUDAARCHS="$(CUDAARCHS)" CUDACXX="$(CUDACXX)" \
    CUDAHOSTCXX="$(CUDAHOSTCXX)" sh cmake/choose_gpu.sh $(CAFFE_GPU)))
  $(if $(filter 0,$(.SHELLSTATUS)),,$(error No GPU build))
endif
override CAFFE_GPU := $(if $(CUDA),ON,OFF)
export CAFFE_GPU
BUILD := build/$(if $(CUDA),gpu,cpu)
TOOLS := .venv/tools$(if $(shell sh packages/conda_prefix.sh),-conda)

# Folders count too, so that removing a file is a change.
SOURCES := CMakeLists.txt pyproject.toml $(LOCK) $(shell find cmake include patches proto \
  python src -name __pycache__ -prune -o -print)
CXX_FILES := $(shell find benchmarks include python src tests -name '*.[ch]pp' \
  -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: update-lock test-oldest test-random patches-edit patches-save
.PHONY: install demo wheel test lint test-caffe test-sanitized test-simulated \
  simulated test-card test-gpu-build test-systems benchmark packages-build packages-test usable
.NOTPARALLEL:

install: .venv/installed-examples-$(CAFFE_GPU)

demo: install
	centerloss compare --out demo $(if $(CUDA),--gpu)

wheel:
	version=$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])') && \
	  sh packages/wheel.sh $$version $(CUDA)

test: lint $(BUILD)/tests-configured
	cmake --build $(BUILD) --target all unit_tests benchmarks
	$(BUILD)/unit_tests --gtest_brief=1
	for narrower in AVX2 SSE41; do ONEDNN_MAX_CPU_ISA=$$narrower \
	  $(BUILD)/unit_tests --gtest_brief=1 --gtest_filter='Convolvers.*' || exit; done
	CAFFE_BUILD=$(BUILD) pytest

lint: .venv/installed-test-$(CAFFE_GPU)
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CXX_FILES)
	mypy packages python/centerloss python/pycaffe

# 10,000 convolutions and 3,000 graphs, at least, against Caffe's own layers.
test-random: .venv/installed-test-$(CAFFE_GPU)
	RANDOM_SCALE=$(or $(SCALE),25) pytest tests/engine/test_random.py

# The locks change only if the tests pass on the newest versions. NVIDIA's wheels
# have a lock of their own, because PyTorch may ask for other versions of them.
update-lock:
	rm -rf .venv
	$(MAKE) test LOCK=
	pip list --format=freeze --exclude caffe-center-loss | sed '/^nvidia/d; s/+.*//' >build/lock
	pip install --dry-run --ignore-installed --no-deps -r packages/cuda12.txt \
	  -r packages/cuda13.txt | sed -n 's/^Would install //p' | tr ' ' '\n' | \
	  sed -E 's/-([0-9][0-9.a-z]*)$$/==\1/' | grep . >build/lock-nvidia
	mv build/lock packages/lock.txt && mv build/lock-nvidia packages/lock-nvidia.txt

# On the lower bounds of pyproject.toml. The linters' verdicts hold only for the lock.
test-oldest:
	rm -rf .venv && mkdir -p build
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' >build/oldest.txt
	$(MAKE) --old-file=lint test LOCK=build/oldest.txt
	rm -rf .venv

# See "Patches" in docs/building.md.
patches-edit: | $(BUILD)/CMakeCache.txt
	sh cmake/patch_series.sh edit patches build/caffe \
	  "$$(sed -n 's/^CAFFE_ORIGINAL:INTERNAL=//p' $|)"

patches-save:
	sh cmake/patch_series.sh save patches build/caffe

$(BUILD)/CMakeCache.txt:
	$(MAKE) install

test-caffe: $(BUILD)/tests-configured
	cmake --build $(BUILD) --target caffe_tests
	sh tests/caffe_suite.sh $(BUILD) $(if $(CUDA),,--gtest_filter='-*GPU*')

test-sanitized: $(TOOLS) | packages-test
	cmake -B build/sanitized -G Ninja -DCAFFE_SANITIZE=ON -DCAFFE_TESTS=ON \
	  -DCAFFE_PYTHON=OFF -DCAFFE_GPU=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O1
	cmake --build build/sanitized --target unit_tests
	build/sanitized/unit_tests --gtest_brief=1

# The GPU build's own sources, on a card that the CPU simulates. See docs/gpu.md.
SIMULATED := PYTHONPATH=$(CURDIR)/build/simulated/python CAFFE_BUILD=build/simulated
CAFFE_TESTS ?= *

simulated: .venv/installed-test-$(CAFFE_GPU)
	cmake -B build/simulated -G Ninja -DCAFFE_GPU=SIMULATED -DCAFFE_TESTS=ON
	cmake --build build/simulated --target all unit_tests caffe_tests
	cmake --install build/simulated --prefix build/simulated/python >/dev/null

test-simulated: simulated
	SIMULATED_GPU=leak_check=1 build/simulated/unit_tests --gtest_brief=1 \
	  --gtest_filter='-Convolvers.*'
	$(SIMULATED) pytest -m gpu
	sh tests/caffe_suite.sh build/simulated --gtest_filter='$(CAFFE_TESTS)'

ifeq ($(CARD),simulated)
test-card: simulated
	$(SIMULATED) python tests/gpu/card_report.py
else
test-card: $(if $(CUDA),$(BUILD)/tests-configured)
	$(if $(CUDA),,$(error This needs a card. To try it without one, add CARD=simulated))
	cmake --build $(BUILD) --target all unit_tests caffe_tests benchmarks
	CAFFE_BUILD=$(BUILD) python tests/gpu/card_report.py
endif

# Compiles and links against NVIDIA's own headers and libraries. It needs no card.
ifdef CUDA
test-gpu-build: .venv/nvidia-$(CUDA) | packages-test
	cmake -B build/nvcc -G Ninja -DCAFFE_GPU=ON -DCAFFE_PYTHON=OFF \
	  -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DCMAKE_CUDA_FLAGS_RELEASE=-DNDEBUG
	cmake --build build/nvcc --target caffe_tool
else
test-gpu-build:
	@if sh cmake/choose_gpu.sh ON >/dev/null; then $(MAKE) $@ CAFFE_GPU=ON; \
	else echo "SKIPPED: the GPU build was not compiled"; fi
endif

test-systems:
	sh packages/install.sh packages/systems.txt
	bash tests/systems.sh $(SYSTEMS)

benchmark: ARGS = $(BUILD)/liblayer_step.so $(if $(CUDA),--gpu)
benchmark: benchmark-layer_step

benchmark-%: $(BUILD)/tests-configured
	cmake --build $(BUILD) --target benchmarks
	CAFFE_BUILD=$(BUILD) python benchmarks/$*.py $(ARGS)

packages-build packages-test: packages-%:
	@sh packages/install.sh packages/$*.txt

# Comes before sudo does. Where there is no Python yet, apt will bring it.
usable:
	@if [ -e .venv/bin/caffe -a -n "$(filter-out $(TOOLS),$(wildcard .venv/tools*))" ]; then \
	  echo ".venv holds a build made $(if $(filter %-conda,$(TOOLS)),without,with) the" \
	    "conda environment. Go back to that, or delete .venv."; \
	  exit 1; fi
	@if command -v $(PYTHON) >/dev/null && \
	  ! $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then \
	  echo "The build needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) -V)."; \
	  cat packages/remedy.txt; exit 1; fi

# An attempt that failed with other libraries leaves nothing behind.
$(TOOLS): | usable packages-build
	rm -rf $(if $(wildcard .venv/tools*),.venv) build/cpu build/gpu build/sanitized \
	  build/simulated build/nvcc
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --upgrade pip -r packages/tools.txt
	touch $@

.venv/nvidia-$(CUDA): $(TOOLS) $(wildcard packages/cuda$(CUDA).txt) packages/lock-nvidia.txt
	.venv/bin/pip install --quiet $(if $(LOCK),--constraint packages/lock-nvidia.txt) \
	  -r packages/cuda$(CUDA).txt
	touch $@

.venv/installed-test-$(CAFFE_GPU): | packages-test
.venv/installed-examples-$(CAFFE_GPU) .venv/installed-test-$(CAFFE_GPU): \
  .venv/installed-%-$(CAFFE_GPU): $(TOOLS) $(if $(CUDA),.venv/nvidia-$(CUDA)) $(SOURCES)
	@echo "Building Caffe (GPU: $(CAFFE_GPU)). The first time takes five to ten minutes on two cores."
	rm -f .venv/installed-*
	$(PIP_INSTALL) -r packages/tools.txt
	$(PIP_INSTALL) --no-build-isolation -Cbuild-dir=$(BUILD) ".[$*]"
	touch $@ .venv/installed-examples-$(CAFFE_GPU)

$(BUILD)/tests-configured: .venv/installed-test-$(CAFFE_GPU)
	cmake -B $(BUILD) -DCAFFE_TESTS=ON
	touch $@
