# Each target sets up what it needs. Set PYTHON to choose the interpreter (3.11 or newer).
PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo [cuda12])
BUILD_INPUTS := pyproject.toml setup.py $(wildcard jaxllama/ops/cpu/kernels/*)
BIN := .venv/bin
COMMA := ,
# An install with this leaves the kernels that an earlier one compiled, which takes minutes.
NO_KERNELS := CC=false CXX=false
QUICK_EXTRAS := test,eval$(if $(GPU),$(COMMA)cuda12)
ALL_EXTRAS := test,eval,lint,reference,notebooks,agents
PYTEST := -m pytest -n 2 --dist loadfile
VLLM ?= vllm==0.36.0
NUMERICS := tests/model tests/checkpoint/test_against_transformers.py \
	tests/quantization/test_quantized_models.py tests/training/test_against_peft.py \
	tests/superposed/test_superposed_reference.py tests/release/test_evaluation.py \
	tests/release/test_released.py

.PHONY: demo test test-slow test-all record lint format test-newest test-avx2 gpu-check package-check
.PHONY: gpu-check-oldest gpu-bench gpu-bench-offline bench lock clean

# Most tests need the eight devices that only the CPU can stand in for.
test test-slow test-newest test-avx2 package-check: export JAX_PLATFORMS = cpu

demo: .venv/installed
	$(BIN)/python run_generate.py --model=$(DEMO_MODEL) --chat --seed=1 --max_gen_len=128 \
		--prompt="In a few sentences, why is the sky blue?"

# The quick tests need neither the network nor torch, which is not even installed for them.
test: .venv/installed-test
	HF_HUB_OFFLINE=1 $(BIN)/python $(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/installed-all
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

test-all: test test-slow
	$(if $(GPU),$(BIN)/python -m pytest -m gpu)

# Asks transformers and peft again for the answers in tests/data/recorded.
record: .venv/installed-all
	$(BIN)/python tests/record.py

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/installed-all
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The quick tests on the newest JAX, which needs a newer Python. The harness is left out, since it
# takes long to install and uses only our public calls.
test-newest: .venv-newest/installed
	.venv-newest/bin/python $(PYTEST) -m '(not slow or newest) and not harness' $(ARGS)

# A newer processor's kernels round otherwise, and would hide a tolerance that is too tight here.
test-avx2: .venv/installed-all
	JAXLLAMA_CPU_KERNELS=avx2 $(BIN)/python $(PYTEST) $(NUMERICS) $(ARGS)

# Compiles for GPUs without one. CUDA takes 6 GB, so it has environments of its own.
# ARGS="-m 'not slow'" leaves out the models at their full depth.
gpu-check: .venv-cuda/installed
	JAX_PLATFORMS=cpu .venv-cuda/bin/python -m pytest -v -s tests/compile_for_h100.py $(ARGS)

# The JAX that Python 3.11 gets.
gpu-check-oldest: .venv-cuda-oldest/installed
	JAX_PLATFORMS=cpu .venv-cuda-oldest/bin/python -m pytest -v -s tests/compile_for_h100.py \
		-k 'one_graph or sort' $(ARGS)

package-check: .venv/installed-test
	$(BIN)/python -m pytest -n 2 tests/install_from_scratch.py

gpu-bench: $(if $(GPU),.venv-cuda/installed .venv-peer/installed .venv-vllm/installed)
	$(if $(GPU),,$(error nvidia-smi finds no GPU. `make gpu-check` needs none))
	.venv-cuda/bin/python -m benchmarks.gpu --peer_python=.venv-peer/bin/python \
		--vllm_python=.venv-vllm/bin/python --budget_s=3600 $(ARGS)

# The same with $(PYTHON) as it is. ARGS=--help lists the parts and flags.
gpu-bench-offline:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

# llama.cpp must be built for this processor, or it is no fair peer.
bench: .venv/installed-all
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' \
		$(BIN)/pip install -q --no-binary llama-cpp-python -e '.[bench]'
	$(BIN)/python -m benchmarks.peers $(ARGS)

lock:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q -e '.[$(ALL_EXTRAS)]'
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)' | sed 's/+cpu$$//' \
		> requirements.lock

clean:
	rm -rf .venv .venv-newest .venv-cuda .venv-cuda-oldest .venv-peer .venv-vllm
	rm -rf build *.egg-info jaxllama/ops/cpu/*.so

.venv/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.$(GPU)'
	touch $@

.venv/installed-test: $(BUILD_INPUTS) requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements.lock -e '.[$(QUICK_EXTRAS)]'
	touch .venv/installed $@

.venv/installed-all: .venv/installed-test
	$(NO_KERNELS) $(BIN)/pip install -q -c requirements.lock -e '.[$(ALL_EXTRAS)]'
	touch $@

# One build of the kernels serves every Python from 3.11 on, as it does in a wheel.
.venv-newest/installed: .venv/installed
	$(NEWEST_PYTHON) -m venv .venv-newest
	$(NO_KERNELS) .venv-newest/bin/pip install -q --upgrade jax flax -e '.[test]'
	# Without CUDA itself, the plugin is enough to lower the GPU's kernels.
	test "$$(uname)" != Linux || .venv-newest/bin/pip install -q --no-deps \
		"jax-cuda12-plugin==$$(.venv-newest/bin/python -c 'import jaxlib; print(jaxlib.__version__)')"
	touch $@

# From 0.12 on, cuDNN does not compile without a device.
.venv-cuda/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv-cuda
	$(NO_KERNELS) .venv-cuda/bin/pip install -q 'jax[cuda12]==0.11.2' 'triton==3.6.*' -e '.[test]'
	touch $@

.venv-cuda-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda-oldest
	$(NO_KERNELS) .venv-cuda-oldest/bin/pip install -q 'jax[cuda12]==0.10.2' -e '.[test]'
	touch $@

# torch's CUDA packages and JAX's install files of the same names.
.venv-peer/installed: pyproject.toml
	$(PYTHON) -m venv .venv-peer
	$(NO_KERNELS) .venv-peer/bin/pip install -q -e '.[reference]'
	touch $@

# vLLM pins its own torch. If it does not install, the benchmark says so and runs the rest.
.venv-vllm/installed:
	-$(PYTHON) -m venv .venv-vllm && .venv-vllm/bin/pip install -q '$(VLLM)' && touch $@
