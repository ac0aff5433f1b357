# Each target sets up what it needs in .venv. Python 3.11 or newer: make PYTHON=python3.13 test
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test lint bench soak pins

help: ## List these targets
	@sed -n 's/^\([a-z]*\):.*## /make \1	/p' Makefile

demo: $(VENV)/.with-run ## Show a faulty service with and without the proxy
	@$(BIN)/retry-proxy demo

test: $(VENV)/.with-test ## Run the tests in two processes; ARGS go to pytest
	$(BIN)/python -m pytest -n 2 --dist loadfile --max-worker-restart 0 $(ARGS)

lint: $(VENV)/.with-lint ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p proxy
	$(BIN)/lint-imports

bench: $(VENV)/.with-test ## Measure overhead and faults beside the installed proxies; over an hour with all four
	@bash .ci/install-programs wrk=wrk nginx=nginx-light h2load=nghttp2-client nghttpd=nghttp2-server
	$(BIN)/python -m bench

soak: $(VENV)/.with-test ## Run an hour of mixed traffic, then each abuse and flood; needs PostgreSQL
	$(BIN)/python -m bench.soak $(ARGS)

pins: $(BIN)/python ## Update the versions that the image installs
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --extra fleet --extra otel \
		--extra postgres --no-annotate --custom-compile-command "make pins" pyproject.toml -o requirements.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed; name it, as in PYTHON=python3.13" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

EXTRAS_test := [test,clients]
EXTRAS_lint := [fleet,otel,plot,postgres,lint]

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	@echo "Installing into $(VENV)"
	@$(BIN)/python -m pip install -qq --disable-pip-version-check --editable '.$(EXTRAS_$*)'
	@touch $@
