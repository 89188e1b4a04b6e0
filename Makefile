PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Exporting the benchmark's models needs torch, which the project's own environment must not have.
EXPORT_VENV := .venv-export

.PHONY: demo test test-full lint bench constraints

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/onnxsmith optimize hf:Xenova/all-MiniLM-L6-v2 --data examples/sentences.txt -o build/demo.bundle
	$(BIN)/onnxsmith run build/demo.bundle "The kettle has just boiled."

test: $(VENV)/installed
	$(BIN)/pytest -m "not full"

test-full: $(VENV)/installed
	$(BIN)/pytest -m full

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

build/benchmarks/resnet-50/model.onnx:
	$(PYTHON) -m venv $(EXPORT_VENV)
	$(EXPORT_VENV)/bin/pip install --quiet torch==2.13.0 transformers onnxscript
	$(EXPORT_VENV)/bin/python benchmarks/export_classifier.py microsoft/resnet-50 $(@D)

bench: $(VENV)/installed build/benchmarks/resnet-50/model.onnx
	$(BIN)/python benchmarks/speedups.py $(MODELS)
	$(BIN)/python benchmarks/overhead.py

# Pin the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/pip install --quiet '.[dev]'
	build/constraints/bin/pip list --format freeze --exclude onnxsmith --exclude pip \
		--exclude setuptools > constraints.txt
