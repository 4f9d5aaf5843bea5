PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Little of torch and Ray is ever imported, and compiling all of it takes a minute.
PIP := $(BIN)/python -m pip install --quiet --no-compile
# Builds in place, so that a second build compiles only what has changed.
BUILD := --no-build-isolation --no-deps -Ccmake.define.FERRY_WERROR=$(if $(CI),ON,OFF)
PTX_FILE := native/device/kernels.ptx
NATIVE := $(shell find native -name '*.cpp' -o -name '*.hpp') $(PTX_FILE)
PACKAGE := pyproject.toml CMakeLists.txt $(NATIVE) $(shell find src -name '*.py')
FORMATTED := $(shell find native tests benchmarks -name '*.c' -o -name '*.[ch]pp' -o -name '*.cu')
# Other libraries' programs listen on every interface, so they run where there is only loopback.
# Where that is forbidden the launcher says why, and then the tests skip and the benchmarks refuse.
CONFINE = $(shell scripts/loopback-only true && echo scripts/loopback-only)

# Many tests wait for a timeout or a child, so there is one worker more than a small machine's cores.
PARALLEL ?= --numprocesses 3 --dist loadgroup

export PATH := $(abspath $(BIN)):$(PATH)
# Otherwise each of the tests' many processes would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test setup lint format test-sanitized test-install wheel peers bench bench-ray bench-storage clean
.PHONY: stub ptx test-all test-races fuzz soak test-rdma test-gpu bench-messaging bench-collectives bench-limits bench-weights bench-serving
.PHONY: vllm test-vllm
.PHONY: bench-links bench-checkpoints s3-server

demo: $(VENV)/.built
	$(BIN)/tensorferry demo

# A sample that fits in eight minutes on two cores. Tests that ARGS names all run.
test: SAMPLE := $(if $(ARGS),,-m "not slow" --spread 3 --spread-devices 4)
test test-all: setup
	$(if $(findstring tests/cluster,$(ARGS)),$(CONFINE)) $(BIN)/python -m pytest $(PARALLEL) $(SAMPLE) $(or $(ARGS),--ignore tests/cluster)
	$(if $(ARGS),,$(CONFINE) $(BIN)/python -m pytest $(SAMPLE) tests/cluster)

setup: $(VENV)/.built $(VENV)/.dev

STUB_FILE := src/tensorferry/_native.pyi
STUB := $(BIN)/python scripts/native_stub.py | $(BIN)/ruff check --fix-only --quiet --stdin-filename $(STUB_FILE) \
	| $(BIN)/ruff format --stdin-filename $(STUB_FILE)
stub: setup
	$(STUB) > $(STUB_FILE)

PTX := $(BIN)/python scripts/compile_kernels.py
ptx: $(VENV)/.dev
	ptx=$$($(PTX)) && printf '%s\n' "$$ptx" > $(PTX_FILE)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(STUB) | diff -u $(STUB_FILE) -
	$(PTX) | diff -u $(PTX_FILE) -
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	$(BIN)/clang-format -i $(FORMATTED)

# $(call instrument,NAME,SANITIZERS,OPTIONS) builds into build/NAME. That build gets an environment
# of its own, which borrows the other one's packages.
PURELIB := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
define instrument
	$(PYTHON) -m venv --without-pip build/$(1)/env
	$(BIN)/python $(PURELIB) > "$$(build/$(1)/env/bin/python $(PURELIB))/borrowed.pth"
	build/$(1)/env/bin/python -m pip install --quiet --ignore-installed $(BUILD) \
		-Cbuild-dir=build/$(1)/cmake -Ccmake.build-type=Debug -Cinstall.strip=false \
		-Ccmake.define.FERRY_SANITIZE=$(2) $(3) .
endef
runtime = $$($(CXX) -print-file-name=lib$(1).so) $$($(CXX) -print-file-name=libstdc++.so)
MEMORY_CHECKS := address,undefined
ASAN := TENSORFERRY_SANITIZED=1 UBSAN_OPTIONS=print_stacktrace=1 \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:verify_asan_link_order=0

# The tests of native code, under AddressSanitizer and UBSan. That build has tests/backends too.
OF_NATIVE_CODE := -m "not slow" --spread 10 tests/conformance tests/engine tests/messaging \
	tests/security/test_admission.py tests/security/test_traffic.py \
	tests/storage tests/devices tests/fuzz tests/soak/test_one_process.py tests/compat/test_yr_reads.py \
	tests/collectives/test_reductions.py tests/collectives/test_faults.py
test-sanitized: setup build/sanitized/.built
	$(ASAN) LD_PRELOAD="$(call runtime,asan)" \
		build/sanitized/env/bin/python -m pytest $(PARALLEL) $(or $(ARGS),$(OF_NATIVE_CODE))
	$(if $(ARGS),,TEST_RDMA=double $(ASAN) LD_PRELOAD="$(call runtime,asan)" \
		build/sanitized/env/bin/python -m pytest $(PARALLEL) --spread 9 $(OF_RDMA) $(ALSO_ON_double))

# The tests in which threads meet, under ThreadSanitizer. It cannot lay out its shadow memory under
# the widest address randomisation, which setarch switches off for this one program. It leaves
# memcpy alone, because a read of users' bytes may overlap their owner's changes by design.
RACES := tests/soak/test_one_process.py tests/conformance/test_threads.py tests/storage/test_file*.py \
	-k "one_process or (test_threads.py and mapped) or races_with or threads_share_a_file"
test-races: setup build/races/.built
	TENSORFERRY_SANITIZED=1 TSAN_OPTIONS=halt_on_error=1:intercept_intrin=0:suppressions=$(abspath tests/tsan.supp) \
		setarch -R env LD_PRELOAD="$(call runtime,tsan)" \
		build/races/env/bin/python -m pytest --capture=sys $(or $(ARGS),$(RACES))
	$(if $(ARGS),,TEST_RDMA=double $(MAKE) test-races ARGS=tests/soak/test_one_process.py)

# Coverage-guided fuzzing of every parser, under the same two sanitizers.
fuzz: setup build/fuzz/libfuzzer.so
	$(call instrument,fuzz,$(MEMORY_CHECKS),-Ccmake.define.FERRY_COVERAGE=ON)
	$(ASAN) LD_PRELOAD="$(abspath build/fuzz/libfuzzer.so) $(call runtime,asan)" \
		build/fuzz/env/bin/python -m tests.fuzz $(ARGS)

# libFuzzer from atheris, whose own definition of the hook only prints an error.
build/fuzz/libfuzzer.so: tests/fuzz/coverage.cpp | $(VENV)/.dev
	$(PIP) atheris
	mkdir -p $(@D)
	$(CXX) -O2 -shared -fPIC -o $@ $< -Wl,--allow-multiple-definition -Wl,--whole-archive \
		"$$($(BIN)/python -c 'import atheris; print(atheris.path())')/libclang_rt.fuzzer_no_main.a" \
		-Wl,--no-whole-archive

# Random transfers among processes that are killed, frozen and cut off. Needs root.
soak: setup
	$(BIN)/python -m tests.soak $(ARGS)

# The conformance suite on rdma, and the tests of rdma and ucx on real verbs. ON=guest boots an
# emulated machine with soft-RoCE, which needs root. ON=card takes this host's own devices, and
# ON=double a double of libibverbs.
ON ?= guest
RDMA_guest := RDMA_VM_SECONDS=14400 scripts/rdma-vm env TEST_RDMA=guest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	$(BIN)/python -m pytest -p timeout --timeout 1800
RDMA_card := TEST_RDMA=card $(BIN)/python -m pytest
RDMA_double := TEST_RDMA=double $(BIN)/python -m pytest $(PARALLEL)
OF_RDMA := -m "not slow" tests/rdma tests/conformance
ALSO_ON_double := tests/engine/test_several_links.py tests/soak/test_one_process.py tests/fuzz \
	-k "rdma or several_links or one_process"
test-rdma: setup
	$(RDMA_$(ON)) $(or $(ARGS),$(OF_RDMA) $(ALSO_ON_$(ON)))

# Real vLLM servers on a CPU, with the drop-ins and the plug-ins. The model is downloaded first,
# since the tests have no network.
test-vllm: setup vllm
	$(BIN)/python -c 'from tests.support.outside import smollm_folder; smollm_folder()'
	$(CONFINE) .venv-vllm/bin/python -m pytest --numprocesses 2 --dist worksteal $(or $(ARGS),tests/vllm)

vllm: .venv-vllm/.installed

# The tests and the benchmark on a real GPU, with the packages that PYTHON has and no network.
REPORT ?= build/gpu
test-gpu:
	$(PYTHON) scripts/test-gpu $(REPORT) $(ARGS)

# Installs from a wheel built from the sdist, and from a git URL, each in a bare environment.
# They are built without optimisation, which takes half the time and packages the same.
# PYTHONS="python3.12 python3.13" builds and tries a wheel for each, instead of for the one in VENV.
test-install: export TEST_PYTHONS := $(PYTHONS)
test-install: setup
	TEST_INSTALL=1 SKBUILD_CMAKE_BUILD_TYPE=None $(BIN)/python -m pytest --numprocesses 2 tests/install

# Builds the sdist, and the wheel from that, with the oldest manylinux tag that its symbols allow.
DIST ?= dist
wheel: $(VENV)/.tools
	built=$$(mktemp -d) && trap 'rm -rf "$$built"' EXIT && \
		$(BIN)/python -m build --no-isolation --outdir "$$built" && \
		$(BIN)/auditwheel repair --wheel-dir "$(DIST)" "$$built"/*.whl && \
		mv "$$built"/*.tar.gz "$(DIST)"

# The libraries that benchmarks and some tests compare with, in an environment of their own.
peers: .venv-peers/.installed

# SeaweedFS, for the tests and the benchmark of S3.
s3-server: .seaweedfs/bin/weed
.seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath .seaweedfs) --channel conda-forge seaweedfs=4.18

bench: setup peers
	$(CONFINE) $(BIN)/python -m benchmarks.engine $(ARGS)

bench-ray: setup peers
	$(CONFINE) $(BIN)/python -m benchmarks.ray_transport $(ARGS)

bench-messaging: setup peers
	$(CONFINE) $(BIN)/python -m benchmarks.messaging $(ARGS)

bench-collectives: setup peers
	$(CONFINE) $(BIN)/python -m benchmarks.collectives $(ARGS)

bench-weights: setup
	$(CONFINE) $(BIN)/python -m benchmarks.weights $(ARGS)

bench-serving: setup peers
	$(CONFINE) $(BIN)/python -m benchmarks.serving $(ARGS)

bench-links: setup
	$(BIN)/python -m benchmarks.links $(ARGS)

bench-limits: setup
	$(BIN)/python -m benchmarks.limits $(ARGS)

bench-storage: setup
	$(PIP) --no-deps -r benchmarks/storage/requirements.txt
	$(BIN)/python -m benchmarks.storage $(ARGS)

bench-checkpoints: setup s3-server
	$(PIP) --no-deps -r benchmarks/storage/requirements.txt
	$(CONFINE) $(BIN)/python -m benchmarks.checkpoints $(ARGS)

clean:
	rm -rf build dist $(VENV) .venv-peers .venv-vllm .seaweedfs

build/sanitized/.built: $(VENV)/.tools $(PACKAGE) $(wildcard tests/backends/*/*)
	$(call instrument,sanitized,$(MEMORY_CHECKS),-Ccmake.define.FERRY_PLUGINS=$(abspath tests/backends))
	touch $@

build/races/.built: $(VENV)/.tools $(PACKAGE)
	$(call instrument,races,thread)
	touch $@

.venv-peers/.installed: benchmarks/install-peers.sh
	PYTHON=$(PYTHON) $<
	touch $@

# vLLM's packages come first on this environment's path, and then those of VENV.
.venv-vllm/.installed: tests/vllm/requirements.txt | $(VENV)/.tools
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-compile --no-deps -r $<
	printf '%s\nimport site; site.addsitedir("%s")\n' $(abspath tests/vllm/site) \
		"$$($(BIN)/python $(PURELIB))" > "$$($(@D)/bin/python $(PURELIB))/borrowed.pth"
	touch $@

$(VENV)/.tools: requirements-build.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements-build.txt
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.tools
	$(PIP) -r requirements-dev.txt
	@# Its dependencies would bring in the real ucxx and CUDA.
	$(PIP) --no-deps distributed-ucxx-cu12==0.52.0
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Building tensorferry, which takes about a minute the first time"
	$(PIP) $(BUILD) -Cbuild-dir=build/dev --editable .
	touch $@
