PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# Builds in place, so that a second build compiles only what has changed.
BUILD := --no-build-isolation --no-deps -Ccmake.define.FERRY_WERROR=$(if $(CI),ON,OFF)
NATIVE := $(shell find native -name '*.cpp' -o -name '*.hpp')
FORMATTED := $(NATIVE) $(shell find tests -name '*.cpp' -o -name '*.hpp')
# Other libraries' programs listen on every interface, so they run where there is only loopback.
CONFINE := $(wildcard ../shared/bin/loopback-only)

export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test setup lint format test-sanitized test-install wheel peers bench bench-storage clean

demo: $(VENV)/.built
	$(BIN)/tensorferry demo

test: setup
	$(BIN)/python -m pytest $(ARGS)

setup: $(VENV)/.built $(VENV)/.dev

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	$(BIN)/clang-format -i $(FORMATTED)

# The conformance suite and the files on a build with AddressSanitizer and UBSan. That build gets an
# environment of its own, which borrows the other one's packages.
SANITIZED := build/sanitized
PURELIB := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
test-sanitized: setup
	$(PYTHON) -m venv --without-pip $(SANITIZED)/env
	$(BIN)/python $(PURELIB) > "$$($(SANITIZED)/env/bin/python $(PURELIB))/borrowed.pth"
	$(SANITIZED)/env/bin/python -m pip install --quiet --ignore-installed $(BUILD) \
		-Cbuild-dir=$(SANITIZED)/cmake -Ccmake.build-type=Debug -Cinstall.strip=false \
		-Ccmake.define.FERRY_SANITIZE=address,undefined .
	TENSORFERRY_SANITIZED=1 ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		UBSAN_OPTIONS=print_stacktrace=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(SANITIZED)/env/bin/python -m pytest $(or $(ARGS),tests/conformance tests/storage/test_file*.py)

# Installs from a wheel built from the sdist, and from a git URL, each in a bare environment.
test-install: setup
	TEST_INSTALL=1 $(BIN)/python -m pytest tests/install

# Builds the sdist, and the wheel from that.
wheel: $(VENV)/.tools
	$(BIN)/python -m build --no-isolation --outdir $(or $(DIST),dist)

# The libraries that benchmarks and some tests compare with, in an environment of their own.
peers: .venv-peers/.installed

bench: setup peers
	$(CONFINE) $(BIN)/python -m benchmarks.engine $(ARGS)

bench-storage: setup
	$(PIP) --no-deps -r benchmarks/storage/requirements.txt
	$(BIN)/python -m benchmarks.storage $(ARGS)

clean:
	rm -rf build dist $(VENV) .venv-peers

.venv-peers/.installed: benchmarks/install-peers.sh
	PYTHON=$(PYTHON) $<
	touch $@

$(VENV)/.tools: requirements-build.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements-build.txt
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.tools
	$(PIP) -r requirements-dev.txt
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Building tensorferry, which takes about a minute the first time"
	$(PIP) $(BUILD) -Cbuild-dir=build/dev --editable .
	touch $@
