# The C++ engine's own tests, in tests/native/engine.
ENGINE_TESTS := build/engine-tests
FUZZ_SECONDS ?= 60
SEED ?= 1

.PHONY: stress-native fuzz-native

ifeq ($(shell uname -s),Linux)
test: build/nccl/nccl.h
endif

# NCCL's header, against which the tests check what horosign declares. The wheel is not kept.
build/nccl/nccl.h: | $(VENV)/pyvenv.cfg
	rm -rf $(@D)
	"$(BIN)/pip" download --quiet --no-deps --no-cache-dir --only-binary=:all: -d $(@D) nvidia-nccl-cu13
	"$(BIN)/python" -c 'import sys, zipfile; sys.stdout.buffer.write(zipfile.ZipFile(sys.argv[1]).read(sys.argv[2]))' \
	  $(@D)/*.whl nvidia/nccl/include/nccl.h > $@.part
	rm $(@D)/*.whl
	mv $@.part $@

stress: stress-native

# The long form of what `make test` runs, under both builds of sanitizers.
stress-native: export OPERATIONS ?= 100000
stress-native: export ROUNDS ?= 50
stress-native: export MUTATIONS ?= 1000000
stress-native: build tools fuzz-native
	SEED=$(SEED) pytest -m "" tests/native/test_native_engine.py -k 'random or may_leave or mutated'

# Coverage-guided fuzzing of the decoder of control messages, with clang's libFuzzer.
fuzz-native: build tools
ifeq ($(shell command -v clang++),)
	@echo "There is no clang++, so the decoder is fuzzed only by seeded mutation."
else
	mkdir -p $(ENGINE_TESTS)/corpus
	CORPUS="$(CURDIR)/$(ENGINE_TESTS)/corpus" pytest -q tests/native/test_native_engine.py -k survives_the_wire
	cmake -S tests/native/engine -B $(ENGINE_TESTS)/clang -G Ninja -DCMAKE_CXX_COMPILER=clang++
	cmake --build $(ENGINE_TESTS)/clang --target fuzzer
	cd $(ENGINE_TESTS) && clang/fuzzer -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_final_stats=1 corpus
endif
