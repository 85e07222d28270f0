# Each target does all of its own set-up, once. See docs/building.md.
PYTHON ?= python3
CAFFE_GPU ?= AUTO

VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH):/usr/local/cuda/bin
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
CUDA := $(shell PATH="$(PATH)" nvcc --version 2>/dev/null | sed -n 's/.*release \([0-9]*\).*/\1/p')
ifeq ($(CAFFE_GPU),AUTO)
  override CAFFE_GPU := $(if $(and $(CUDA),$(shell nvidia-smi -L 2>/dev/null | grep '^GPU')),ON,OFF)
endif
ifeq ($(filter ON OFF,$(CAFFE_GPU)),)
  $(error CAFFE_GPU is "$(CAFFE_GPU)". Give ON, OFF or AUTO)
endif
export CAFFE_GPU
GPU := $(filter ON,$(CAFFE_GPU))
BUILD := build/$(if $(GPU),gpu,cpu)

# Folders count too, so that removing a file is a change.
SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake include patches proto \
  python src -name __pycache__ -prune -o -print)
CXX_FILES := $(shell find benchmarks include python src tests -name '*.[ch]pp' \
  -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: install demo test lint test-caffe test-sanitized benchmark \
  packages-build packages-test
.NOTPARALLEL:

install: .venv/installed-examples-$(CAFFE_GPU)

demo: install
	centerloss compare --out demo $(if $(GPU),--gpu)

test: lint $(BUILD)/tests-configured
	cmake --build $(BUILD) --target all unit_tests emulated_cuda_tests \
	  cuda_kernels layer_step
	$(BUILD)/unit_tests --gtest_brief=1
	$(BUILD)/emulated_cuda_tests --gtest_brief=1
	CAFFE_BUILD=$(BUILD) pytest

lint: .venv/installed-test-$(CAFFE_GPU)
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CXX_FILES)
	mypy python/centerloss python/pycaffe

# Caffe's own C++ tests. Run them when a patch or an engine changes.
test-caffe: $(BUILD)/tests-configured
	cmake --build $(BUILD) --target caffe_tests
	cd $(BUILD)/caffe-source && GLOG_minloglevel=2 ../caffe_tests \
	  $(if $(GPU),,--gtest_filter='-*GPU*')

test-sanitized: .venv/tools | packages-test
	cmake -B build/sanitized -G Ninja -DCAFFE_SANITIZE=ON -DCAFFE_TESTS=ON \
	  -DCAFFE_PYTHON=OFF -DCAFFE_GPU=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O1
	cmake --build build/sanitized --target unit_tests
	build/sanitized/unit_tests --gtest_brief=1

benchmark: $(BUILD)/tests-configured
	cmake --build $(BUILD) --target layer_step
	python benchmarks/layer_step.py $(BUILD)/liblayer_step.so $(if $(GPU),--gpu)

packages-build packages-test: packages-%:
	@sh packages/install.sh packages/$*.txt

.venv/tools: | packages-build
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --upgrade pip cmake ninja pybind11 scikit-build-core
	touch $@

.venv/nvidia: .venv/tools
	$(if $(CUDA),,$(error The GPU build needs nvcc, from CUDA 12 or 13, on the PATH))
	.venv/bin/pip install --quiet -r packages/cuda$(CUDA).txt
	touch $@

.venv/installed-test-$(CAFFE_GPU): | packages-test
.venv/installed-examples-$(CAFFE_GPU) .venv/installed-test-$(CAFFE_GPU): \
  .venv/installed-%-$(CAFFE_GPU): .venv/tools $(if $(GPU),.venv/nvidia) $(SOURCES)
	@echo "Building Caffe (GPU: $(CAFFE_GPU)). The first time takes a few minutes."
	rm -f .venv/installed-*
	.venv/bin/pip install --quiet --no-build-isolation -Cbuild-dir=$(BUILD) ".[$*]"
	touch $@ .venv/installed-examples-$(CAFFE_GPU)

$(BUILD)/tests-configured: .venv/installed-test-$(CAFFE_GPU)
	cmake -B $(BUILD) -DCAFFE_TESTS=ON
	touch $@
