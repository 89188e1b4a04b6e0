PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# With the heavy extras. The first stays without them, as most installs are.
TORCH_VENV := .venv-torch
TORCH_BIN := $(TORCH_VENV)/bin
ALL_EXTRAS := audio,dev,libraries,serve,torch,llm,ray,tensorrt-rtx,video,webgpu
HEADERS := build/headers
VULKAN := build/vulkan
PROMETHEUS := build/prometheus
MLSERVER := build/mlserver
ENCODERS := build/encoders
C_FILES := $(wildcard src/onnxsmith/kernels/native/*) $(wildcard tests/*.c benchmarks/*.c)
ARM := build/arm
KERNELS := build/kernels-built
# The tests start thousands of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE
TWO_AT_ONCE := --numprocesses 2 --dist worksteal
# Or NumPy's and PyTorch's threads spin on the other test's core. The engines ignore it.
ONE_THREAD := OMP_NUM_THREADS=1

.PHONY: demo test full-tools test-full gpu-check arm-check platform-check lint bench bench-avx2 bench-kernels bench-holdout bench-error-rates bench-costs bench-start bench-serve bench-encode bench-differences bench-recommend bench-language bench-sequences bench-label-free backend-cases stubs constraints

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[audio,dev,serve,video]'
	touch $@

$(TORCH_VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[$(ALL_EXTRAS)]'
	touch $@

# Installing builds them too, but an editable install does not notice a change in C.
$(KERNELS): $(VENV)/installed $(filter src/%,$(C_FILES))
	$(BIN)/python src/onnxsmith/kernels/building.py
	mkdir -p build && touch $@

demo: $(VENV)/installed
	$(BIN)/onnxsmith optimize hf:Xenova/all-MiniLM-L6-v2 --data examples/sentences.txt -o build/demo.bundle
	$(BIN)/onnxsmith run build/demo.bundle "The kettle has just boiled."

test: $(KERNELS)
	$(ONE_THREAD) $(BIN)/pytest -m "not full" $(TWO_AT_ONCE)

# The C++ headers that the engines' wheels lack. Without micromamba, the tests that need them skip.
$(HEADERS):
	-micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge --no-deps \
		'onnxruntime-cpp=1.24.2=*cpu' nlohmann_json

# A Vulkan driver that computes on the CPU, for the WebGPU provider.
$(VULKAN):
	-micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge \
		mesa-lavapipe libvulkan-loader

# For promtool, which conda-forge's package lacks. Unpacked, since installing it starts a server.
$(PROMETHEUS):
	-mkdir -p build && cd build && apt-get download prometheus && dpkg --extract prometheus_*.deb prometheus
	rm -f build/prometheus_*.deb

full-tools: $(TORCH_VENV)/installed $(ENCODERS)/onnx/installed $(HEADERS) $(VULKAN) $(PROMETHEUS)

test-full: $(KERNELS) full-tools
	$(ONE_THREAD) $(TORCH_BIN)/pytest -m "full and not alone" $(TWO_AT_ONCE)
	$(TORCH_BIN)/pytest -m alone

# With the Python that has your GPU's packages. It installs and downloads nothing.
gpu-check:
	PYTHONPATH="$(abspath src)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu_check.py $(ENGINES)

$(BIN)/uv: $(VENV)/installed
	$(BIN)/pip install --quiet uv && touch $@

# An aarch64 Python and its wheels; a C library that is new enough for OpenVINO; and a QEMU that
# emulates /proc/cpuinfo, without which ONNX Runtime crashes.
$(ARM)/installed: $(BIN)/uv
	micromamba create --quiet --yes --prefix $(abspath $(ARM)) --channel conda-forge \
		--platform linux-aarch64 python=3.11 libstdcxx
	micromamba create --quiet --yes --prefix $(abspath $(ARM))/qemu --channel conda-forge 'qemu-execve-aarch64>=9'
	cd $(ARM) && apt-get download libc6-arm64-cross && dpkg --extract libc6-arm64-cross_*.deb debian
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --target $(ARM)/packages \
		--python-platform aarch64-manylinux_2_35 --constraint constraints.txt --requirement pyproject.toml
	touch $@

arm-check: $(ARM)/installed
	$(BIN)/python benchmarks/arm_check.py $(ARM)

# Whether the dependencies resolve to wheels on other systems. grpcio has none for Windows on Arm.
RESOLVE := MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet pyproject.toml --extra audio \
	--python-version 3.12 --only-binary :all: --python-platform
platform-check: $(BIN)/uv
	$(RESOLVE) x86_64-pc-windows-msvc --extra serve >/dev/null
	$(RESOLVE) aarch64-pc-windows-msvc >/dev/null
	$(RESOLVE) aarch64-apple-darwin --extra serve >/dev/null
	$(RESOLVE) aarch64-manylinux_2_35 --extra serve >/dev/null

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/clang-tidy --quiet $(filter src/%.c,$(C_FILES)) -- -std=gnu11 -Wall -Wextra -Wno-unused-parameter

bench: $(KERNELS) $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/speedups.py $(MODELS)

bench-avx2: $(KERNELS) $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/avx2_only.py benchmarks/speedups.py --reuse $(MODELS)

bench-kernels: $(KERNELS) $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/kernel_shares.py

bench-holdout: $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/holdout.py $(MODELS)

bench-error-rates: $(KERNELS) $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/error_rates.py $(MODELS)

bench-costs: $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/overhead.py
	$(TORCH_BIN)/python benchmarks/memory.py
	$(TORCH_BIN)/python benchmarks/footprint.py

bench-start: $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/starts.py $(MODELS)

# Apart, since it needs an older protobuf than onnxsmith's tests do.
# MLServer's parallel workers do not start on a newer uvloop.
$(MLSERVER)/installed: constraints.txt
	$(PYTHON) -m venv --upgrade-deps $(MLSERVER)
	$(MLSERVER)/bin/pip install --quiet mlserver==1.7.1 'uvloop<0.22' \
		$$(grep -E '^onnxruntime=' constraints.txt)
	touch $@

bench-serve: $(TORCH_VENV)/installed $(MLSERVER)/installed
	$(TORCH_BIN)/python benchmarks/serving.py

# Apart, since each back end needs another, older transformers. They borrow all else.
PEERS_onnx := 'sentence-transformers<6' 'optimum-onnx==0.1.*' 'transformers==4.57.*' fastembed
PEERS_openvino := 'optimum-intel==2.4.*' datasets
$(ENCODERS)/%/installed: $(TORCH_VENV)/installed
	$(PYTHON) -m venv --clear $(@D)
	printf '%s\n' $(abspath $(TORCH_VENV))/lib/*/site-packages $(abspath src) > $$(echo $(@D)/lib/*/site-packages)/borrowed.pth
	$(@D)/bin/pip install --quiet $(PEERS_$*)
	touch $@

bench-encode: $(KERNELS) $(ENCODERS)/onnx/installed $(ENCODERS)/openvino/installed
	$(TORCH_BIN)/python benchmarks/encoding.py

bench-differences: $(VENV)/installed
	$(BIN)/python benchmarks/differences.py

bench-recommend: $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/choosing.py

bench-language: $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/language.py $(MODELS)

bench-sequences: $(KERNELS) $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/sequences.py $(MODELS)

bench-label-free: $(TORCH_VENV)/installed
	$(TORCH_BIN)/python benchmarks/label_free.py

backend-cases: $(VENV)/installed
	$(BIN)/python benchmarks/backend_cases.py

# An old protoc, since its code runs on every newer protobuf but on no older one.
stubs:
	$(PYTHON) -m venv --clear build/protoc
	build/protoc/bin/pip install --quiet 'grpcio-tools==1.76.*'
	build/protoc/bin/python -m grpc_tools.protoc --proto_path src --python_out src \
		src/onnxsmith/serve/protocol/inference_server.proto

# Pin the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/pip install --quiet '.[$(ALL_EXTRAS)]'
	build/constraints/bin/pip list --format freeze --exclude onnxsmith --exclude pip \
		--exclude setuptools > constraints.txt
