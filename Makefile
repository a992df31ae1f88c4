# Shortcuts over CMake. PRESET is release, cpu-only or sanitize.
PRESET ?= release
PREFIX ?= /usr/local
BUILD := build/$(PRESET)

.PHONY: all configure install demo test test-huge test-memory test-threads test-python test-models fuzz lint format clean

all: configure
	cmake --build $(BUILD) --target faltung_cli

configure:
	@scripts/install-packages build
	cmake --preset $(PRESET) $(CMAKE_FLAGS)

install: configure
	cmake --build $(BUILD) --target faltung_cli faltung_shared
	cmake --install $(BUILD) --prefix "$(PREFIX)"

demo: all
	$(BUILD)/faltung tune bench/resnet50.tsv

test: configure
	cmake --build $(BUILD)
	OMP_WAIT_POLICY=passive ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $$(nproc)

test-huge: configure
	cmake --build $(BUILD) --target faltung_tests
	ctest --test-dir $(BUILD) --build-config huge --label-regex huge --verbose

# AddressSanitizer and UBSan. The build is not optimised, so the tests that are slowest there are
# left to `make test PRESET=sanitize`. LLVM's OpenMP leaks when a team grows, so it gets two threads.
LONG := *SimdTarget*:*Threads:*.Rewrites:*LongSums*:*HugeSteps*:On/HardShapes*:On/SettingsTest*
LONG := $(LONG):*ASampledCheck*:*AcceptsRightResults*:*TimedRunsRotate*:*ADetour*:HeapUse.*:ThreadCount.*:ThreadPool.*
test-memory:
	@scripts/install-packages build
	@scripts/install-packages sanitizers
	cmake --preset memory
	cmake --build build/memory --target faltung_tests faltung_c_tests
	OMP_NUM_THREADS=2 build/memory/faltung_tests --gtest_brief=1 --gtest_filter='-*Gpu*:Huge/*:$(LONG)'
	OMP_NUM_THREADS=2 FALTUNG_STORE=none build/memory/faltung_c_tests

# ThreadSanitizer cannot see inside OpenMP's runtime, so that gets one thread. The build is not
# optimised, so the long tests that start no thread are left out.
ONE_THREAD := *Conformance*:CheckerTest*:Each/Parsers*
test-threads:
	@scripts/install-packages build
	cmake --preset threads
	cmake --build build/threads --target faltung_tests
	OMP_NUM_THREADS=1 build/threads/faltung_tests --gtest_brief=1 --gtest_filter='-*Gpu*:Huge/*:$(ONE_THREAD):$(LONG)'

test-python:
	@scripts/install-packages build
	@scripts/install-packages python
	scripts/test-python

test-models:
	@scripts/install-packages build
	@scripts/install-packages python
	FALTUNG_SLOW_TESTS=1 scripts/test-python -m slow

fuzz:
	@scripts/install-packages build
	@scripts/install-packages fuzz
	cmake --preset fuzz
	cmake --build build/fuzz --target faltung_fuzz
	scripts/fuzz

lint:
	@scripts/install-packages build
	@scripts/install-packages lint
	@scripts/install-packages python
	scripts/lint

format:
	@scripts/install-packages lint
	@scripts/install-packages python
	scripts/lint --format

clean:
	rm -rf build
