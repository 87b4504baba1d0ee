# Every target but gpu-check sets up what it needs in $(VENV). docs/contributing.md describes them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := "$(BIN)/python" -m pytest
ECOSYSTEM ?= .venv-ecosystem
BENCHMARKS ?= accumulators updates fit split auto forecasts whole_steps two_towers joining \
	longest_row images stages stage_errors saved_tensors input_pipeline distributed scaling backup
DEMO_CLUSTER := tests/test_cli.py::test_the_demos_cluster_listens_only_in_a_network_of_its_own
CC_SOURCES = $(shell find cc benchmarks tests -name '*.h' -o -name '*.cc' -o -name '*.cu')

export TF_CPP_MIN_LOG_LEVEL ?= 2
# pip compiles none of the many modules that are never imported, and Python keeps the others.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo library test split faults ecosystem stress installs slow matrix bazel bench \
	bench-long-rows gpu-check lint format

demo: library
	"$(BIN)/tf-accum" demo $(ARGS)

$(VENV)/.installed: pyproject.toml setup.py
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet --no-compile --editable '.[demo,dev]'
	touch "$@"

library: $(VENV)/.installed
	"$(BIN)/tf-accum" build

test: library
	$(PYTEST) --numprocesses=2 --dist=worksteal $(ARGS)

# The plain allocator does not count its memory.
split: library
	TF_CPU_ALLOCATOR_USE_BFC=true $(PYTEST) --numprocesses=2 --dist=worksteal -m slow \
		tests/compiler tests/split tests/sizing $(ARGS)

# Tests that share a cluster are in one group.
faults: library
	$(PYTEST) --numprocesses=2 --dist=loadgroup -m slow tests/backup tests/distributed tests/training \
		$(DEMO_CLUSTER) $(ARGS)

# The other packages are pinned, and are kept out of $(VENV) to show that none is needed.
$(ECOSYSTEM)/.installed: pyproject.toml setup.py tests/ecosystem/requirements.txt
	test -x "$(ECOSYSTEM)/bin/python" || $(PYTHON) -m venv "$(ECOSYSTEM)"
	"$(ECOSYSTEM)/bin/python" -m pip install --quiet --no-compile --editable . \
		-r tests/ecosystem/requirements.txt
	touch "$@"

ecosystem: $(ECOSYSTEM)/.installed
	"$(ECOSYSTEM)/bin/tf-accum" build
	TF_CPU_ALLOCATOR_USE_BFC=true "$(ECOSYSTEM)/bin/python" -m pytest --numprocesses=2 \
		--dist=worksteal tests/ecosystem $(ARGS)

# oneDNN's allocator never gives memory back, so one huge tensor would leave none for the next test.
stress: library
	TF_ENABLE_ONEDNN_OPTS=0 $(PYTEST) -m slow tests/stress $(ARGS)

installs: $(VENV)/.installed
	$(PYTEST) -m slow tests/native/test_install.py $(ARGS)

slow: library
	$(PYTEST) -m slow --ignore=tests/distributed --ignore=tests/stress --ignore=tests/split \
		--ignore=tests/compiler --ignore=tests/sizing --ignore=tests/training \
		--ignore=tests/backup --ignore=tests/native/test_install.py --deselect=$(DEMO_CLUSTER) $(ARGS)

matrix:
	.ci/matrix $(ARGS)

bazel: $(VENV)/.installed
	PYTHON_BIN_PATH="$(abspath $(BIN))/python" bazel/test.sh $(ARGS)

bench: library
	set -e; for name in $(BENCHMARKS); do "$(BIN)/python" -m benchmarks.$$name $(ARGS); done

bench-long-rows: $(ECOSYSTEM)/.installed
	"$(ECOSYSTEM)/bin/python" -m benchmarks.long_rows $(ARGS)

gpu-check:
	$(PYTHON) -m benchmarks.gpu.check $(ARGS)

lint: $(VENV)/.installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/clang-format" --dry-run --Werror $(CC_SOURCES)

format: $(VENV)/.installed
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .
	"$(BIN)/clang-format" -i $(CC_SOURCES)
