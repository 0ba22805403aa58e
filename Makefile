# Every target does its own set-up, under .venv and build. CONTRIBUTING.md lists them and the variables.

PYTHON ?= python3
JOBS ?= $(shell nproc)
AMD_TARGETS ?= $(shell $(PYTHON) -m build_support.targets)
# Those that a family lists, and those that none does. No test runs on them.
OTHER_TARGETS ?= gfx908 gfx1031 gfx1036 gfx1103 gfx1152 gfx1250 gfx90a:xnack-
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
NVCC ?= $(or $(shell command -v nvcc),build/nvcc/nvidia/cu13/bin/nvcc)
CMAKE_TOOLS := $(DOCTEST_INCLUDE)/doctest/doctest.h \
               $(shell command -v cmake >/dev/null && command -v ninja >/dev/null || echo $(VENV)/has-dev-tools)

# $(call configure,BACKEND,TARGETS,OPTIONS). In the tests, compiling the host code takes longer than running it.
configure = cmake -S . -B build/$(1) -G Ninja -DHIPATTN_BACKEND=$(1) '-DHIPATTN_TARGETS=$(2)' \
            -DHIPATTN_DOCTEST_INCLUDE=$(abspath $(DOCTEST_INCLUDE)) -DCMAKE_CXX_FLAGS_RELEASE=-O1 $(3) $(CMAKE_ARGS)

.PHONY: demo install dev-install quick test full python-tests cpp-tests sanitizer-tests planted-faults install-tests \
        vllm-tests rocm-extension device-tests other-targets cuda-tests cuda-syntax oldest-torch isa-report lint lint-python \
        lint-cpp lint-kernels format clean configure-cpu configure-rocm windows-tests
.NOTPARALLEL:

demo: install $(VENV)/has-example-packages
	$(VENV_PYTHON) -m hipattn check

install: $(VENV)/has-torch
	@echo "Compiling hipattn. The first time takes a few minutes."
	rm -rf build/lib.*
	$(VENV_PYTHON) -m pip install --no-build-isolation --no-deps .

dev-install: install $(VENV)/has-dev-tools

PYTEST = HIPATTN_REQUIRE_PACKAGES=1 OMP_NUM_THREADS=1 $(VENV_PYTHON) -m pytest -n 2 --dist worksteal

# The other folders take longer to import than their quick tests take to run.
quick: dev-install
	$(PYTEST) -q -m quick tests/ops tests/contracts tests/integrations/test_patch.py $(PYTEST_ARGS)

test: python-tests cpp-tests

# Everything that needs no GPU. .ci/run takes a part of each.
full:
	$(MAKE) EXHAUSTIVE=1 test lint sanitizer-tests planted-faults install-tests rocm-extension isa-report \
	  device-tests other-targets cuda-syntax oldest-torch vllm-tests windows-tests

python-tests: dev-install
	$(PYTEST) $(if $(EXHAUSTIVE),,-m 'not exhaustive') $(PYTEST_ARGS)

# The Python tests run each op on the other targets too.
cpp-tests: configure-cpu
	cmake --build build/cpu -j $(JOBS)
	ctest --test-dir build/cpu -j $(JOBS) --output-on-failure --no-tests=error \
	  $(if $(EXHAUSTIVE),,-R '^([a-z_]+|kernels.gfx942|kernels.gfx1151)$$')

# Wavefronts run in another order than in cpp-tests, and `char` is unsigned, as it is on ARM.
# With no SANITIZED_TARGETS, only the host tests run.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_TARGETS ?= gfx942 gfx1151
SANITIZED_TESTS = host $(if $(SANITIZED_TARGETS),emulator $(SANITIZED_TARGETS:%=kernels.%))
sanitizer-tests: $(CMAKE_TOOLS)
	$(call configure,cpu,,-B build/sanitized -DCMAKE_BUILD_TYPE=None \
	  '-DCMAKE_CXX_FLAGS=-Og -funsigned-char -Werror=narrowing -Werror=type-limits $(SANITIZE)')
	cmake --build build/sanitized -j $(JOBS) --target hipattn_host_tests \
	  $(if $(SANITIZED_TARGETS),hipattn_emulator_tests hipattn_kernel_tests)
	HIPATTN_EMULATOR_FLAGS='$(SANITIZE)' HIPATTN_EMULATOR_SEED=1 ctest --test-dir build/sanitized -j $(JOBS) \
	  --output-on-failure --no-tests=error -R '^($(subst $() ,|,$(strip $(SANITIZED_TESTS))))$$'

# doctest gets a folder of its own, as the one that holds it may hold Linux's C library too.
windows-tests: $(CMAKE_TOOLS)
	@for tool in x86_64-w64-mingw32-g++-posix wine; do command -v $$tool >/dev/null || \
	  { echo "There is no $$tool. Run: apt-get install g++-mingw-w64-x86-64-posix wine wine64"; exit 1; }; done
	mkdir -p build/windows/include
	ln -sfn $(abspath $(DOCTEST_INCLUDE))/doctest build/windows/include/doctest
	$(call configure,cpu,,-B build/windows --toolchain cmake/Mingw.cmake -DCMAKE_BUILD_TYPE=None \
	  -DHIPATTN_DOCTEST_INCLUDE=$(CURDIR)/build/windows/include -DHIPATTN_WARNINGS_AS_ERRORS=ON)
	cmake --build build/windows -j $(JOBS)
	WINEPREFIX=$(CURDIR)/build/windows/wine WINEDEBUG=-all ctest --test-dir build/windows --output-on-failure \
	  --no-tests=error

planted-faults: dev-install
	$(VENV_PYTHON) -m scripts.planted_faults --jobs $(JOBS) $(FAULTS)

install-tests: $(VENV)/has-dev-tools
	scripts/check_installs.sh $(VENV_PYTHON) $(INSTALLS)

VLLM_VENV := $(CURDIR)/build/vllm-venv
vllm-tests: dev-install $(VLLM_VENV)/has-vllm
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 VLLM_CACHE_ROOT=$(VLLM_VENV)/cache \
	  $(VLLM_VENV)/bin/python -m pytest tests/vllm_backend $(PYTEST_ARGS)

rocm-extension: $(VENV)/has-torch $(HIPCC)
	ROCM_HOME=$(abspath $(dir $(realpath $(HIPCC)))..) scripts/check_rocm_build.sh $(VENV_PYTHON) gfx942

device-tests: configure-rocm
	cmake --build build/rocm -j $(JOBS) --target hipattn_device_tests
	cp build/rocm/hipattn_device_tests build/hipattn_device_tests

other-targets: $(HIPCC)
	mkdir -p build/other-targets
	printf '%s\n' $(OTHER_TARGETS) | xargs -t -P $(JOBS) -I TARGET $(HIPCC) --offload-arch=TARGET -std=c++17 -Icsrc \
	  -Icsrc/include -funsigned-char -c tests/cpp/any_target.hip -o build/other-targets/TARGET.o

cuda-syntax: $(NVCC)
	JOBS=$(JOBS) scripts/check_cuda_syntax.sh $(PYTHON) $(NVCC)

# The tests run with one torch, so this compiles the ops against the headers of the oldest that is supported.
oldest-torch: build/oldest-torch/torch/version.py configure-cpu
	printf '%s\n' csrc/torch/*.cpp | xargs -P $(JOBS) -n 1 $(CXX) -std=c++17 -fsyntax-only -Icsrc -Icsrc/include \
	  -I$(<D)/include -I$(<D)/include/torch/csrc/api/include -DTORCH_EXTENSION_NAME=_C \
	  -I$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))') -Ibuild/cpu/generated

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

$(VLLM_VENV)/has-vllm: scripts/make_vllm_venv.sh | $(VENV)/has-dev-tools
	scripts/make_vllm_venv.sh $(VENV_PYTHON) $(VLLM_VENV)
	touch $@

build/doctest/usr/include/doctest/doctest.h:
	@command -v apt-get >/dev/null || { echo "Install doctest, or set DOCTEST_INCLUDE to its include folder."; exit 1; }
	scripts/unpack_debs.sh build/doctest doctest-dev

$(FETCHED_ROCM)/bin/hipcc:
	scripts/hip_toolchain.sh $(FETCHED_ROCM)

build/nvcc/nvidia/cu13/bin/nvcc: | $(VENV)/has-torch
	$(VENV_PYTHON) -m pip install --quiet --target build/nvcc \
	  $(patsubst %,'nvidia-%==13.0.*',cuda-nvcc cuda-runtime cuda-cccl cuda-crt nvvm)

build/oldest-torch/torch/version.py: | $(VENV)/has-torch
	$(VENV_PYTHON) -m pip install --quiet --no-deps --target build/oldest-torch torch==2.7.1
