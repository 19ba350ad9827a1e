# `make demo` and `make test` set up everything they need: in .venv, and in the user's cache folder.

PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
NATIVE := $(if $(filter Linux,$(shell uname -s)),shim mock)
# By default the files with the most tests go first, which leaves those that wait on a cluster to end the run alone.
PARALLEL := $(BIN)/pytest -q --durations=5 --numprocesses=4 --dist=loadfile --no-loadscope-reorder
UNIT_TESTS := $(PARALLEL) -m "not long"
E2E_TESTS := $(BIN)/pytest -q --durations=5 e2e
# The folders left out test C, or code that no dependency's version bears on.
OLDEST_TESTS := .venv-oldest/bin/pytest -q -m "(not slow and not cluster) or oldest" \
	$(addprefix --ignore=tests/,shim mock chaos sharing agent admission scheduling/gang scheduling/preemption queueing ranks docs selftest suspension)

# Without bytecode every start of Python compiles its imports again, which doubles what it costs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long quick lint unit e2e e2e-image e2e-kind test-oldest oldest-environment bench hardware-wheels setup native clean
.NOTPARALLEL:

demo: setup ## Watch pods share a GPU on a local cluster. KEEP=1 leaves it up.
	@$(BIN)/gpuslice sandbox demo $(if $(KEEP),--keep)

# The end-to-end tests wait for half of their time, so the others run beside them. Nothing goes through the
# pipe: unlike `&`, it lets Ctrl-C reach both sides.
test: lint native oldest-environment ## Everything but test-long.
	@rm -f build/*.status
	@{ $(E2E_TESTS); echo $$? > build/e2e.status; } > build/e2e.log 2>&1 | \
		{ nice $(OLDEST_TESTS); oldest=$$?; nice $(UNIT_TESTS); echo $$((oldest | $$?)) > build/unit.status; } < /dev/null
	@cat build/e2e.log
	@exit $$(($$(cat build/e2e.status) | $$(cat build/unit.status)))

quick: .venv/dev native ## The tests that take no time and need no cluster.
	$(BIN)/pytest -q -m "not slow and not cluster"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: .venv/dev native
	$(UNIT_TESTS)

test-long: .venv/dev native ## The few tests that `make test` has no time for.
	$(PARALLEL) -m long

e2e: .venv/dev native
	$(E2E_TESTS)

e2e-image: .venv/dev native ## The same on deploy/Dockerfile's image, built by buildah. [BASE=IMAGE]
	mkdir -p build && rm -f build/image.tar
	buildah build --file deploy/Dockerfile --target without-toolkit $(if $(BASE),--build-arg "BASE=$(BASE)") \
		--tag docker-archive:build/image.tar .
	$(E2E_TESTS) --image=build/image.tar

e2e-kind: .venv/dev native ## The same on kind, which needs Docker. [KUBERNETES=1.35.0] [KEEP=1]
	$(BIN)/python -m e2e.kind $(if $(KUBERNETES),--kubernetes "$(KUBERNETES)") $(if $(KEEP),--keep)

test-oldest: oldest-environment ## The built wheel, on the lowest version of each dependency that it allows.
	$(OLDEST_TESTS)

oldest-environment: .venv/dev
	rm -rf build/wheel
	$(UV) build --quiet --wheel --python $(BIN)/python --out-dir build/wheel
	$(UV) venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(UV) pip install --quiet --python .venv-oldest --resolution lowest-direct \
		--requirements pyproject.toml --extra sandbox --extra plots --extra test
	$(UV) pip install --quiet --python .venv-oldest --no-deps build/wheel/*.whl

ifeq ($(NAME),hardware)
# It runs on the Python that has PyTorch, perhaps with no network, so it installs nothing and has no .venv.
HARDWARE_PATH := $(CURDIR)/driver$(if $(WHEELS),:$(CURDIR)/build/hardware-packages)
bench: native
ifdef WHEELS
	@rm -rf build/hardware-packages
	@for wheel in "$(WHEELS)"/*.whl; do \
		test -f "$$wheel" || { echo "make bench: $(WHEELS) has no wheels: fill it with make hardware-wheels" >&2; exit 2; }; \
		$(PYTHON) -m zipfile --extract "$$wheel" build/hardware-packages || exit; done
endif
	@PYTHONPATH="$(HARDWARE_PATH)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.hardware \
		$(if $(PART),--part "$(PART)") $(if $(JSON),--json "$(JSON)") $(OPTIONS)
else
bench: .venv/dev native ## NAME=sharing|packing|churn|binding|queueing|ranks|usage|idle|chaos [TRACES=DIR], NAME=load [PART=...] [BASELINE=PYTHON], or NAME=hardware
	@case "$(NAME)" in sharing|packing|churn|binding|load|queueing|ranks|usage|idle|chaos) ;; \
		*) echo "make bench: NAME must be sharing, packing, churn, binding, load, queueing, ranks, usage, idle, chaos or hardware" >&2; exit 2;; esac
	$(BIN)/python -m benchmarks.$(NAME) $(if $(TRACES),--traces "$(TRACES)") \
		$(if $(PART),--part "$(PART)") $(if $(BASELINE),--baseline "$(BASELINE)")
endif

hardware-wheels: ## What NAME=hardware needs with no network, in build/wheels. [PYTHON_VERSION=3.12] [MACHINE=x86_64]
	@rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --dest build/wheels --only-binary=:all: \
		$(if $(PYTHON_VERSION),--python-version "$(PYTHON_VERSION)") \
		$(foreach glibc,2_28 2_17,--platform manylinux_$(glibc)_$(or $(MACHINE),$(shell uname -m))) \
		$$($(PYTHON) benchmarks/hardware/needs.py)

setup: .venv/base native ## Only the `gpuslice` command, in .venv/bin.

native:
	@for library in $(NATIVE); do $(MAKE) --silent -C driver/native/$$library || exit; done

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"gpuslice needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	@echo "Making a Python environment in .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet uv

.venv/base: pyproject.toml | $(UV)
	@echo "Installing gpuslice and building its C libraries"
	@$(UV) pip install --quiet --python .venv --editable ".[sandbox,plots]"
	@touch $@

.venv/dev: pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .venv --editable ".[sandbox,plots,test,browser,lint]"
	@touch $@ .venv/base

clean:
	rm -rf .venv .venv-oldest build driver/gpuslice/lib
