# Every target does its own set-up, under .venv and build. docs/install.md lists them and the variables.

PYTHON ?= python3
JOBS ?= $(shell nproc)
AMD_TARGETS ?= $(shell $(PYTHON) -m build_support.targets)
CUDA_TARGETS ?= sm_80+PTX;sm_90
CLANG_FORMAT ?= clang-format-22
CLANG_TIDY ?= clang-tidy-22

VENV := $(CURDIR)/.venv
VENV_PYTHON := $(VENV)/bin/python
export PATH := $(PATH):$(VENV)/bin
export MAX_JOBS ?= $(JOBS)
export HIPATTN_CACHE_DIR ?= $(CURDIR)/build/emulator-cache

# What the machine lacks is fetched. What it has is used, so the C++ targets also work with no network.
DOCTEST_INCLUDE ?= $(if $(wildcard /usr/include/doctest/doctest.h),/usr/include,build/doctest/usr/include)
FETCHED_ROCM := $(CURDIR)/build/hip-toolchain
HIPCC ?= $(firstword $(wildcard $(addsuffix /bin/hipcc,$(ROCM_HOME) $(ROCM_PATH))) $(shell command -v hipcc) \
                     $(wildcard /opt/rocm/bin/hipcc) $(FETCHED_ROCM)/bin/hipcc)
CMAKE_TOOLS := $(DOCTEST_INCLUDE)/doctest/doctest.h \
               $(shell command -v cmake >/dev/null && command -v ninja >/dev/null || echo $(VENV)/has-dev-tools)

# $(call configure,BACKEND,TARGETS,OPTIONS)
configure = cmake -S . -B build/$(1) -G Ninja -DHIPATTN_BACKEND=$(1) '-DHIPATTN_TARGETS=$(2)' \
            -DHIPATTN_DOCTEST_INCLUDE=$(abspath $(DOCTEST_INCLUDE)) $(3) $(CMAKE_ARGS)

.PHONY: demo install test python-tests cpp-tests device-tests cuda-tests isa-report lint lint-python lint-cpp \
        lint-kernels sanitizer-tests planted-faults format clean configure-cpu configure-rocm
.NOTPARALLEL:

demo: install $(VENV)/has-example-packages
	$(VENV_PYTHON) -m hipattn check

install: $(VENV)/has-torch
	@echo "Compiling hipattn. The first time takes a few minutes."
	rm -rf build/lib.*
	$(VENV_PYTHON) -m pip install --no-build-isolation --no-deps .

test: python-tests cpp-tests

python-tests: install $(VENV)/has-dev-tools
	HIPATTN_REQUIRE_PACKAGES=1 OMP_NUM_THREADS=1 $(VENV_PYTHON) -m pytest -n 2 $(PYTEST_ARGS)

cpp-tests: configure-cpu
	cmake --build build/cpu -j $(JOBS)
	ctest --test-dir build/cpu -j $(JOBS) --output-on-failure --no-tests=error

# Each target runs its waves in another order than it does in cpp-tests.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_TARGETS ?= gfx942 gfx1151
sanitizer-tests: $(CMAKE_TOOLS)
	$(call configure,cpu,,-B build/sanitized -DCMAKE_BUILD_TYPE=None '-DCMAKE_CXX_FLAGS=-Og $(SANITIZE)')
	cmake --build build/sanitized -j $(JOBS) --target hipattn_host_tests hipattn_emulator_tests hipattn_kernel_tests
	HIPATTN_EMULATOR_FLAGS='$(SANITIZE)' HIPATTN_EMULATOR_SEED=1 ctest --test-dir build/sanitized -j $(JOBS) \
	  --output-on-failure --no-tests=error -R '^(host|emulator$(subst $() ,,$(SANITIZED_TARGETS:%=|kernels.%)))$$'

planted-faults: install $(VENV)/has-dev-tools
	$(VENV_PYTHON) -m scripts.planted_faults

device-tests: configure-rocm
	cmake --build build/rocm -j $(JOBS) --target hipattn_device_tests
	cp build/rocm/hipattn_device_tests build/hipattn_device_tests

cuda-tests: $(CMAKE_TOOLS)
	$(call configure,cuda,$(CUDA_TARGETS))
	cmake --build build/cuda -j $(JOBS) --target hipattn_device_tests
	cp build/cuda/hipattn_device_tests build/hipattn_cuda_tests

isa-report: $(HIPCC)
	$(PYTHON) -m scripts.isa_report --hipcc $(HIPCC) --jobs $(JOBS) \
	  --targets $(subst ;, ,$(AMD_TARGETS)) $(ISA_ARGS)

configure-cpu: $(CMAKE_TOOLS)
	$(call configure,cpu)

configure-rocm: $(CMAKE_TOOLS) $(HIPCC)
	$(call configure,rocm,$(AMD_TARGETS),-DHIPATTN_HIPCC=$(HIPCC) -DHIPATTN_ROCWMMA_INCLUDE=$(HIPATTN_ROCWMMA_INCLUDE))

CPP_FILES = $(shell find csrc examples tests -name '*.cpp' -o -name '*.h' -o -name '*.hip')

lint: lint-python lint-cpp lint-kernels

lint-python: $(VENV)/has-dev-tools
	$(VENV_PYTHON) -m ruff check .
	$(VENV_PYTHON) -m ruff format --check .
	$(VENV_PYTHON) -m mypy

lint-cpp: configure-cpu $(VENV)/has-torch
	@$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	CLANG_TIDY=$(CLANG_TIDY) JOBS=$(JOBS) scripts/tidy.sh host $(VENV_PYTHON)

lint-kernels: configure-rocm
	CLANG_TIDY=$(CLANG_TIDY) JOBS=$(JOBS) scripts/tidy.sh kernels $(HIPCC)

format: $(VENV)/has-dev-tools
	$(VENV_PYTHON) -m ruff format .
	@$(CLANG_FORMAT) -i $(CPP_FILES)

clean:
	rm -rf build dist python/*.egg-info python/hipattn/*.so python/hipattn/_built_against.txt

$(VENV)/has-torch:
	scripts/make_venv.sh $(PYTHON) $(VENV)
	touch $@

$(VENV)/has-example-packages: requirements-dev.txt $(VENV)/has-torch
	$(VENV_PYTHON) -m pip install --quiet -c requirements-dev.txt transformers
	touch $@

# torch is named, so that pip picks the torchvision that suits it and does not replace it.
$(VENV)/has-dev-tools: requirements-dev.txt $(VENV)/has-torch
	$(VENV_PYTHON) -m pip install --quiet -r requirements-dev.txt \
	  torch==$$($(VENV_PYTHON) -c 'from importlib.metadata import version; print(version("torch"))')
	scripts/mend_torchvision.sh $(VENV)
	touch $@

build/doctest/usr/include/doctest/doctest.h:
	@command -v apt-get >/dev/null || { echo "Install doctest, or set DOCTEST_INCLUDE to its include folder."; exit 1; }
	scripts/unpack_debs.sh build/doctest doctest-dev

$(FETCHED_ROCM)/bin/hipcc:
	scripts/hip_toolchain.sh $(FETCHED_ROCM)
