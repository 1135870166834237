# Sets up .venv, builds maskwise and runs its demo, tests, linters and benchmarks.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .venv/bin
CONDA := $(CURDIR)/build/conda
OWN_NVCC := build/nvcc/nvidia/cu13/bin/nvcc
, := ,
CPP_FILES := $(shell find bindings examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/$(dir $(OWN_NVCC))
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Packages are installed without bytecode, and many tests start a Python of their own.
unexport PYTHONDONTWRITEBYTECODE

# Runs every time, and compiles what has changed. The extension, the C++ tests and clang-tidy share
# this one build of the library.
INSTALL := $(BIN)/pip install --no-build-isolation --no-deps --editable . -C build-dir=build/release
CTEST := $(BIN)/ctest --output-on-failure --no-tests=error --parallel $(JOBS) --test-dir
# Threads that spin while they wait would take the other workers' time.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses $(JOBS) --dist loadfile
OLD_TRANSFORMERS := $(shell sed -n 's/^transformers = .*"transformers>=\([0-9.]*\)".*/\1/p' pyproject.toml)
# For runs that are many times slower.
FEWER_TESTS := MASKWISE_TEST_EFFORT=0.15
OLD_CPU_TESTS := MASKWISE_TEST_QEMU_X86=1 MASKWISE_TEST_EFFORT=0.05 GTEST_FILTER='-*/gpu:*Gpu*:Emulator*'

WINDOWS := $(CURDIR)/build/windows-python
WINDOWS_PACKAGES := $(WINDOWS)/Lib/site-packages
MINGW := x86_64-w64-mingw32-g++-posix
# Intel's OpenMP dies when it asks Wine about the cores, and JAX in Wine's own C++ library.
WINE := WINEPREFIX=$(CURDIR)/build/wine WINEDEBUG=-all KMP_AFFINITY=disabled GLOO_SOCKET_IFNAME=lo \
	HF_HUB_DISABLE_SYMLINKS=1 \
	WINEDLLOVERRIDES='winedbg.exe=d;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b'

# $(call apt,COMMAND,PACKAGES) installs Debian's packages unless the command succeeds.
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get
apt = @if ! { $(1); } >/dev/null 2>&1 && command -v apt-get >/dev/null; then \
	echo "Running $(APT) install $(2)"; $(APT) update -qq; \
	$(APT) install -qq --yes --no-install-recommends $(2) >/dev/null; fi

# $(call variant,NAME,OPTIONS) builds the C++ library once more, in build/NAME.
variant = $(BIN)/cmake -S . -B build/$(1) -G Ninja -DMASKWISE_CUDA=OFF $(2) \
	&& $(BIN)/cmake --build build/$(1)
sanitized = -DMASKWISE_SANITIZE=$(1) -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-Og -g1"
cross = -DMASKWISE_TESTS=ON -DMASKWISE_EMULATOR=OFF -DMASKWISE_GTEST_SOURCE=/usr/src/googletest \
	--toolchain tests/toolchains/$(1).cmake

.PHONY: demo bench docs test test-cpp test-python test-old-transformers test-gpu-code \
	test-emulated-gpu test-sanitized test-stress test-platforms test-old-cpus test-arm test-clang \
	test-windows test-windows-python build-windows test-wheel test-packages sweep lint format \
	install install-with-tests googletest
.NOTPARALLEL:

demo: install
	$(BIN)/python examples/demo.py $(if $(TEXT),--text "$$TEXT")

bench: install
	$(BIN)/python -m maskwise bench

docs: .venv/has-docs
	$(BIN)/mkdocs build

test: test-cpp test-python test-old-transformers test-gpu-code test-emulated-gpu test-sanitized \
	test-old-cpus test-wheel lint

test-cpp: install-with-tests
	$(CTEST) build/release

test-python: install-with-tests
	$(call apt,command -v espeak-ng,espeak-ng)
	$(PYTEST)

# The plugins of newer packages don't load beside the older ones.
test-old-transformers: install-with-tests build/transformers-$(OLD_TRANSFORMERS)
	PYTHONPATH=build/transformers-$(OLD_TRANSFORMERS) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -q tests/python/transformers/test_transformers_versions.py

# With the extra, since the newer `kernels` in .venv would stop its import.
build/transformers-%: | .venv/has-test
	$(BIN)/pip install --quiet --no-compile --upgrade --target $@.partial 'transformers[hub-kernels]==$*'
	mv $@.partial $@

test-emulated-gpu: install-with-tests
	MASKWISE_TEST_EFFORT=0.25 $(PYTEST) --gpu=$$(ls build/release/bindings/emulated/_core*)

# Counts in the compiled kernels, and the emulator's layouts against CuTe's.
test-gpu-code: install-with-tests build/gpu-tools
ifeq ($(shell uname -s),Linux)
	PYTHONPATH=build/gpu-tools $(BIN)/pytest -q -m gpu_code
endif

build/gpu-tools: | .venv/has-build
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ --group gpu-tools

test-sanitized: .venv/has-build googletest
	$(call variant,sanitized,-DMASKWISE_TESTS=ON $(call sanitized,address$(,)undefined))
	$(FEWER_TESTS) $(CTEST) build/sanitized

test-stress: .venv/has-build googletest
	$(call variant,threads,-DMASKWISE_TESTS=ON -DMASKWISE_EMULATOR=OFF $(call sanitized,thread))
	$(FEWER_TESTS) $(CTEST) build/threads
	$(call apt,command -v clang++-16,clang-16 libclang-rt-16-dev)
	$(call variant,fuzz,-DCMAKE_CXX_COMPILER=clang++-16 $(call sanitized,fuzzer-no-link$(,)address$(,)undefined))
	cd build/fuzz && tests/fuzz/fuzz_arguments -max_total_time=60 -timeout=10 -len_control=0 -max_len=600

test-platforms: test-old-cpus test-arm test-clang test-windows test-windows-python test-wheel \
	test-packages

test-old-cpus: install-with-tests
ifeq ($(shell uname -sm),Linux x86_64)
	$(call apt,command -v qemu-x86_64,qemu-user)
	printf '%s\n' Nehalem Haswell | $(OLD_CPU_TESTS) xargs -P $(JOBS) -I CPU \
		qemu-x86_64 -cpu CPU,check=off build/release/tests/cpp/interface_tests --gtest_brief=1
endif

test-arm: .venv/has-build googletest
	$(call apt,command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++,qemu-user g++-aarch64-linux-gnu)
	$(call variant,arm,$(call cross,aarch64))
	$(FEWER_TESTS) $(CTEST) build/arm

# The compiler and library of macOS.
test-clang: .venv/has-build googletest
	$(call apt,clang++-16 -stdlib=libc++ -E -include span -x c++ /dev/null,clang-16 libc++-16-dev libc++abi-16-dev)
	$(call variant,clang,$(call cross,clang))
	$(CTEST) build/clang

test-windows: build-windows
	$(WINE) $(CTEST) build/windows

# Python wants pipes for its streams there.
test-windows-python: SHELL := bash -o pipefail
test-windows-python: build-windows
	rm -rf $(WINDOWS_PACKAGES)/maskwise*
	cp -r python/maskwise .venv/lib/*/site-packages/maskwise-*.dist-info $(WINDOWS_PACKAGES)
	cp build/windows/bindings/_core.* $(WINDOWS_PACKAGES)/maskwise/_core.pyd
	$(WINE) $(FEWER_TESTS) OMP_WAIT_POLICY=passive wine $(WINDOWS)/python.exe -m pytest -q \
		--numprocesses $(JOBS) --dist loadfile $(TESTS) </dev/null 2>&1 | cat

build-windows: install-with-tests $(WINDOWS_PACKAGES)/torch
	$(call apt,command -v wine && command -v $(MINGW),wine wine64 g++-mingw-w64-x86-64-posix)
	$(call variant,windows,$(call cross,windows) -DMASKWISE_PYTHON=ON \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -DPython_INCLUDE_DIR=$(WINDOWS)/include \
		-DPython_LIBRARY=$(WINDOWS)/libs/python311.lib)
	$(MINGW) -shared tests/toolchains/bcryptprimitives.def -o $(WINDOWS)/bcryptprimitives.dll
	$(WINE) winecfg -v win10

# Python 3.12 asks Windows for its version in a way that Wine 8 can't answer. Unlike pip, uv reads
# a package's requirements as those of another platform.
$(WINDOWS_PACKAGES)/torch: | .venv/has-cross
	micromamba create --yes --quiet --prefix $(WINDOWS) --platform win-64 --channel conda-forge python=3.11
	$(BIN)/uv pip install --quiet --native-tls --python-platform windows --python-version 3.11 \
		--target $(WINDOWS_PACKAGES) --group test

test-wheel: install-with-tests
	$(BIN)/python tools/package-check wheel cmake

test-packages: .venv/has-build $(CONDA)/bin/actionlint
	$(CONDA)/bin/actionlint
	$(BIN)/python tools/package-check sdist git
	$(BIN)/python tools/package-check wheel oldest --python $(CONDA)/bin/python

# Every text model type of Transformers, or those in TYPES, against eager attention.
sweep: install-with-tests
	$(BIN)/python tests/python/support/sweep_transformers.py $(TYPES)

# With a Python that has the stable ABI.
$(CONDA)/bin/actionlint:
	micromamba create --yes --quiet --prefix $(CONDA) --channel conda-forge actionlint python=3.12

# clang-tidy reads a file once for each way it is compiled, and GPU kernels through the emulator.
lint: install-with-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python tools/include-check
	@$(BIN)/clang-format --dry-run -Werror $(CPP_FILES)
	@echo $(filter %.cpp,$(CPP_FILES)) | xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/release

format: .venv/has-test
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP_FILES)

# Without a GPU, the CUDA kernels are not worth their minutes.
install: .venv/has-demo
	MASKWISE_CUDA=$${MASKWISE_CUDA:-$$(nvidia-smi >/dev/null 2>&1 && echo AUTO || echo OFF)} \
		$(INSTALL) -C cmake.define.MASKWISE_TESTS=OFF

# On Linux, this fails unless it compiles the kernels for each GPU that we name, without a spill.
ifeq ($(shell uname -s),Linux)
install-with-tests: export MASKWISE_CUDA ?= ON
ifeq ($(MASKWISE_CUDA:ON=)$(CUDACXX)$(shell command -v nvcc),)
install-with-tests: $(OWN_NVCC)
endif
endif
install-with-tests: .venv/has-test googletest
	$(INSTALL) -C cmake.define.MASKWISE_TESTS=ON \
		-C 'cmake.define.CMAKE_CUDA_ARCHITECTURES=80-real;90'

$(OWN_NVCC): | .venv/has-build
	$(BIN)/pip install --quiet --no-warn-conflicts --target build/nvcc --group nvcc

# Installs one of pyproject.toml's dependency groups, which pip reads since 25.1.
.venv/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --no-compile --group $*
	touch $@

# Where this can't install it, CMake says what to install.
googletest:
	$(call apt,$(CXX) -std=c++20 -E -include gtest/gtest.h -x c++ /dev/null,libgtest-dev)
