PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-avx2 test-lowest man

demo: .venv/runtime
	$(BIN)/jz gen-image "a red apple" -o out.png

# Two test processes share the cores, so their idle threads must sleep and not spin.
# The tests start `jz` hundreds of times, so it is compiled first, even where Python is told to keep no bytecode.
test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.package.descriptor_types > .venv/descriptor_types.py
	$(BIN)/mypy .venv/descriptor_types.py
	$(BIN)/python -m compileall -q jiuzhang_cli
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile

# The tests on an x86 machine, with our kernels, Torch and NumPy each held to AVX2. TESTS narrows them.
AVX2 := NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c
AVX2 += ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2
AVX2 += NPY_DISABLE_CPU_FEATURES=X86_V4,AVX512_ICL,AVX512_SPR OPENBLAS_CORETYPE=Haswell
test-avx2: .venv/dev
	$(AVX2) OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile $(TESTS)

# The tests with every dependency at its lower bound. Run it after changing one.
test-lowest:
	$(PYTHON) -m venv --clear .venv/lowest
	.venv/lowest/bin/pip install --quiet $$($(PYTHON) -m tests.by_hand.lowest_versions) --editable ".[dev]"
	OMP_WAIT_POLICY=passive .venv/lowest/bin/pytest -n 2 --dist loadfile

man: .venv/runtime
	$(BIN)/python -m jiuzhang_cli.cli.manual man

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/runtime
