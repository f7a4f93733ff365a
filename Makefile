PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
DEMO := runs/demo
PROMPT := Write a short review of the cafe on the corner.

.PHONY: demo test lint format

demo: .venv/installed
	$(BIN)/stylevec train --out $(DEMO)
	$(BIN)/stylevec refine $(DEMO)
	@printf '\n%s\n' "$(PROMPT)"
	@for answer in "unsteered positive 0" "positive positive 1" "negative negative 1"; do \
		set -- $$answer; printf '\n[%s]\n' $$1; \
		$(BIN)/stylevec generate "$(PROMPT)" --vector $(DEMO)/styles/refined/$$2.safetensors --strength $$3 \
			--max-new-tokens 48 || exit; \
	done
	@printf '\nNow the comparison with activation vectors and with asking, which takes some minutes.\n\n'
	$(BIN)/stylevec run --out $(DEMO) --methods trained,activation,refined,prompted

# Three processes suit two cores, since the SLURM tests mostly wait.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# torch goes first and alone, so that no other package's range picks its version.
.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing stylevec into .venv"
	$(INSTALL) torch
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev,deepspeed]"
	@touch $@
