# Sets up .venv, builds maskwise and runs its demo, tests, linters and benchmarks.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .venv/bin
CPP_FILES := $(shell find bindings examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

# Runs every time, and compiles what has changed. The extension, the C++ tests and clang-tidy share
# this one build of the library.
INSTALL := $(BIN)/pip install --no-build-isolation --no-deps --editable . -C build-dir=build/release
CTEST := $(BIN)/ctest --output-on-failure --no-tests=error --parallel $(JOBS) --test-dir

.PHONY: demo bench test test-cpp test-sanitized test-python lint format \
	install install-with-tests googletest
.NOTPARALLEL:

demo: install
	$(BIN)/python examples/demo.py $(if $(TEXT),--text "$$TEXT")

bench: install
	$(BIN)/python -m maskwise bench

test: test-cpp test-python test-sanitized lint

test-cpp: install-with-tests
	$(CTEST) build/release

test-python: install-with-tests
	$(BIN)/pytest

test-sanitized: .venv/has-test googletest
	$(BIN)/cmake -S . -B build/sanitized -G Ninja -DMASKWISE_TESTS=ON -DMASKWISE_SANITIZE=ON \
		-DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-Og -g1"
	$(BIN)/cmake --build build/sanitized
	$(CTEST) build/sanitized

# clang-tidy reads a file once for each way it is compiled: the kernels, for each instruction set.
lint: install-with-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run -Werror $(CPP_FILES)
	@echo $(filter %.cpp,$(CPP_FILES)) | xargs -t -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/release

format: .venv/has-test
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP_FILES)

install: .venv/has-demo
	$(INSTALL) -C cmake.define.MASKWISE_TESTS=OFF

install-with-tests: .venv/has-test googletest
	$(INSTALL) -C cmake.define.MASKWISE_TESTS=ON

# Installs one of pyproject.toml's dependency groups, which pip reads since 25.1.
.venv/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/pip install --group $*
	touch $@

# Where this can't install it, CMake says what to install.
googletest: APT = $(if $(filter 0,$(shell id -u)),,sudo) apt-get
googletest:
	@if ! echo '#include <gtest/gtest.h>' | $(CXX) -std=c++20 -E -x c++ - >/dev/null 2>&1 \
		&& command -v apt-get >/dev/null; then \
		echo "Installing GoogleTest: $(APT) install libgtest-dev"; \
		$(APT) update; $(APT) install --yes libgtest-dev || true; \
	fi
