# Shortcuts over CMake. PRESET is release, cpu-only or sanitize.
PRESET ?= release
BUILD := build/$(PRESET)

.PHONY: all configure demo test lint format clean

all: configure
	cmake --build $(BUILD) --target faltung_cli

configure:
	@scripts/install-packages build
	cmake --preset $(PRESET) $(CMAKE_FLAGS)

demo: all
	$(BUILD)/faltung tune bench/resnet50.tsv

test: configure
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

lint: configure
	@scripts/install-packages lint
	scripts/lint $(BUILD)

format:
	@scripts/install-packages lint
	scripts/lint --format

clean:
	rm -rf build
