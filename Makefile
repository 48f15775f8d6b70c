PYTHON ?= python3
BIN := .venv/bin
DECLARED := pyproject.toml $(wildcard requirements/*.txt)
DEMO_MODEL := distilbert/distilbert-base-uncased-finetuned-sst-2-english
ORT_WEB := tests/browser/node_modules/installed

.PHONY: bytecode bench bench-diagnosis demo test lint test-slow test-docs test-browser report-image bench-allclose bench-faults bench-precision bench-scaling

demo: .venv/installed
	$(BIN)/onnxproof export $(DEMO_MODEL) build/demo --overwrite

test: lint bytecode $(if $(CI),$(ORT_WEB))
	$(BIN)/pytest -n 2 --dist loadfile $(if $(CI),-m 'not slow')

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/installed-dev $(ORT_WEB)
	$(BIN)/pytest -m slow

.PHONY: test-oldest
test-oldest: .peers/oldest/installed
	.peers/oldest/bin/pytest -n 2 --dist loadfile

# Each library in requirements/ at its lower bound, with whatever versions of the extras go with those.
.peers/oldest/installed: $(DECLARED)
	$(PYTHON) -m venv --clear .peers/oldest
	sed 's/>=/==/' requirements/*.txt > .peers/oldest/bounds.txt
	.peers/oldest/bin/pip install -c .peers/oldest/bounds.txt -e '.[dev]'
	touch $@

test-docs: .venv/installed-dev $(ORT_WEB)
	$(BIN)/pytest -m slow tests/documentation

test-browser: .venv/installed-dev $(ORT_WEB)
	$(BIN)/pytest -m browser

report-image: demo
	$(BIN)/python benchmarks/report_image.py $(DEMO_MODEL) build/demo

bench-allclose: .venv/installed
	$(BIN)/python benchmarks/allclose.py

bench-precision: .venv/installed
	$(BIN)/python -m benchmarks.precision --write

bench-faults: .venv/installed .peers/optimum/installed bytecode
	$(BIN)/python -m benchmarks.faults --write

.PHONY: bench-faults-real
bench-faults-real: .venv/installed-dev .peers/optimum/installed .peers/genai/installed bytecode
	$(BIN)/python -m benchmarks.faults.real --write

bench: .venv/installed-dev .peers/optimum/installed bytecode
	$(BIN)/python -m benchmarks.speed

.PHONY: bench-decode
bench-decode: .venv/installed-dev
	$(BIN)/python -m benchmarks.decode

.PHONY: coverage
coverage: .venv/installed
	$(BIN)/python -m benchmarks.coverage --write

.PHONY: coverage-operators
coverage-operators: .venv/installed
	$(BIN)/python -m benchmarks.operators --write

.PHONY: node-tests
node-tests: .venv/installed bytecode
	$(BIN)/python benchmarks/node_tests.py

bench-scaling: .venv/installed bytecode
	$(BIN)/python benchmarks/scaling.py

bench-diagnosis: .venv/installed
	$(BIN)/python benchmarks/diagnosis_time.py

# Where Python is told to write none, every child process would compile the package again.
bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q src

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(DECLARED) | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: $(DECLARED) | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed

# optimum-onnx needs an older transformers than we do, so it lives apart.
# With our PyTorch, so that a benchmark compares the exporters and not two builds of it.
.peers/optimum/installed: | .venv/installed
	$(PYTHON) -m venv .peers/optimum
	.peers/optimum/bin/pip install "optimum-onnx[onnxruntime]==0.1.0" accelerate pillow sentencepiece onnxscript timm \
		$$($(BIN)/pip freeze | grep -E '^torch(vision)?==')
	touch $@

# Only its model builder is used, which is plain Python on our own libraries.
.peers/genai/installed: | .venv/installed
	$(BIN)/pip install --no-deps --upgrade --target .peers/genai onnxruntime-genai==0.18.0
	touch $@

CONSUMED := build/consumers
CONSUMED_EXPORTS := $(foreach task,classification generation hybrid translation speech picture,$(CONSUMED)/$(task)/onnxproof.json)
GENAI_EXPORTS := $(foreach task,generation hybrid,$(CONSUMED)/genai/$(task)/onnxproof.json)
CONSUMED_MODEL = $$($(PYTHON) -c 'import json; print(json.load(open("$<"))["model"])')
CONSUMED_SOURCES := $(shell find src -name '*.py')
OFFLINE := HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 TRANSFORMERS_VERBOSITY=error \
	HF_HUB_DISABLE_TELEMETRY=1 ORT_DISABLE_TELEMETRY=1

.PHONY: consumers
consumers: $(CONSUMED_EXPORTS) $(GENAI_EXPORTS) $(CONSUMED)/pytorch.json .peers/optimum/installed consumers/node_modules/installed
	$(OFFLINE) .peers/optimum/bin/python consumers/ask_optimum.py $(CONSUMED) $(CONSUMED)/optimum.json
	$(OFFLINE) node consumers/ask_transformers_js.js $(CONSUMED) $(CONSUMED)/transformers.js.json
	$(OFFLINE) $(BIN)/python consumers/ask_genai.py $(CONSUMED)/genai $(CONSUMED)/genai.json
	$(BIN)/python consumers/judge.py $(foreach side,pytorch optimum transformers.js genai,$(CONSUMED)/$(side).json)

# The hardest case for external data: four graphs, one of which reads its weights inside an If.
$(CONSUMED)/translation/onnxproof.json: export FORCE_ONNX_EXTERNAL_DATA = 1

$(CONSUMED)/%/onnxproof.json: consumers/tasks/%.json $(CONSUMED_SOURCES) | .venv/installed
	$(BIN)/onnxproof export $(CONSUMED_MODEL) $(@D) --layout hub --overwrite

$(CONSUMED)/genai/%/onnxproof.json: consumers/tasks/%.json $(CONSUMED_SOURCES) | .venv/installed-dev
	$(BIN)/onnxproof export $(CONSUMED_MODEL) $(@D) --layout genai --runtime onnxruntime --runtime genai --overwrite

$(CONSUMED)/hybrid/onnxproof.json $(CONSUMED)/genai/hybrid/onnxproof.json: $(CONSUMED)/random-hybrid/config.json

$(CONSUMED)/random-hybrid/config.json: consumers/make_hybrid.py | .venv/installed
	$(BIN)/python $<

$(CONSUMED)/pytorch.json: consumers/ask_pytorch.py consumers/questions.py $(CONSUMED_EXPORTS)
	$(OFFLINE) $(BIN)/python $< $@

consumers/node_modules/installed $(ORT_WEB): %/node_modules/installed: %/package-lock.json
	cd $* && npm ci --ignore-scripts
	touch $@
