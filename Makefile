PYTHON ?= python3
BIN := .venv/bin
PARTS := codegen dsl ops runtime schedules

.PHONY: types

# mypy cannot follow setuptools' package-dir table, so it gets a tree of links laid out as the installed package is.
types:
	@tree=$$(mktemp -d) && mkdir $$tree/scanfold && \
	ln -s "$(CURDIR)"/api/*.py $(addprefix "$(CURDIR)"/,$(PARTS)) $$tree/scanfold && \
	MYPYPATH=$$tree $(BIN)/mypy -p scanfold; status=$$?; rm -r $$tree; exit $$status
