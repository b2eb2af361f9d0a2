PYTHON ?= python3
BIN := .venv/bin
PARTS := codegen dsl ops runtime schedules
ARCH ?= sm_90
# The CUDA compiler comes from pip where there is none on the path.
COMMA := ,
NVCC_EXTRA := $(if $(shell command -v nvcc),,$(COMMA)nvcc)

.PHONY: demo test test-all lint types benchmark gpu-benchmark gpu-bundle

# Each set of extras is installed once, and again when the project's metadata changes.
.venv/installed-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
.venv/installed-demo: EXTRAS = plot
.venv/installed-test: EXTRAS = cuda,plot,test$(NVCC_EXTRA)
.venv/installed-bench: EXTRAS = bench,plot,test

demo: .venv/installed-demo
	$(BIN)/scanfold check examples/online_softmax.py
	$(BIN)/scanfold tune examples/online_softmax.py:softmax --shape rows=4096,n=1024 --budget 10
	$(BIN)/python examples/online_softmax.py
	$(BIN)/scanfold emit examples/online_softmax.py:softmax --shape rows=4096,n=1024 --target $(ARCH) -o build/demo/softmax
	$(BIN)/scanfold check examples/ssm_scan.py
	$(BIN)/scanfold tune examples/ssm_scan.py:selective_scan --shape b=2,d=512,t=1024,n=16 --budget 10
	$(BIN)/python examples/ssm_scan.py
	$(BIN)/scanfold emit examples/ssm_scan.py:selective_scan --shape b=8,d=2048,t=4096,n=16 --target $(ARCH) -o build/demo/selective_scan

test: .venv/installed-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-all: .venv/installed-test
	$(BIN)/python -m pytest -m ""

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow setuptools' package-dir table, so it gets a tree of links laid out as the installed package is.
types: .venv/installed-test
	@tree=$$(mktemp -d) && mkdir $$tree/scanfold && \
	ln -s "$(CURDIR)"/api/*.py $(addprefix "$(CURDIR)"/,$(PARTS)) $$tree/scanfold && \
	MYPYPATH=$$tree $(BIN)/mypy -p scanfold; status=$$?; rm -r $$tree; exit $$status

benchmark: .venv/installed-bench
	$(BIN)/python -m benchmarks.cpu

gpu-benchmark: .venv/installed-test
	$(BIN)/python -m benchmarks.gpu --minutes 120

gpu-bundle: .venv/installed-test
	$(BIN)/python -m benchmarks.gpu.packing --arch $(ARCH) -o build/scanfold-gpu.tar.gz
