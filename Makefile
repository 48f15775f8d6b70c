PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := distilbert/distilbert-base-uncased-finetuned-sst-2-english

.PHONY: demo test lint test-slow bench-allclose

demo: .venv/installed
	$(BIN)/onnxproof export $(DEMO_MODEL) build/demo --overwrite

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

bench-allclose: .venv/installed
	$(BIN)/python benchmarks/allclose.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed

# optimum-onnx needs an older transformers than we do, so it lives apart.
.peers/optimum/installed:
	$(PYTHON) -m venv .peers/optimum
	.peers/optimum/bin/pip install "torch==2.13.0" "optimum-onnx[onnxruntime]==0.1.0" \
		accelerate pillow sentencepiece onnxscript
	touch $@
